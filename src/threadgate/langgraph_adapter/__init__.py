"""Every private or undocumented part of LangGraph that Threadgate relies on. Each has a contract test."""
