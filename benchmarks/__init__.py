"""Benchmarks of a real gateway on a private PostgreSQL. See `python -m benchmarks --help`."""
