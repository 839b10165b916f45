"""Metrics and traces, both made from the gateway's own log lines."""
