"""Threads that 0.1.0 left at, inside and after every kind of gate."""
