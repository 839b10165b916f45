"""The pages for people: the console and the API reference."""
