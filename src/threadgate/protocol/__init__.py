"""The thread-scoped protocol, as an adapter over runs and their event log."""
