"""Plays random requests against random graphs on a real server, and judges only effects and responses.

It shares no code with the gateway's rules, so that a case that they miss is not missed here for the same reason.
"""
