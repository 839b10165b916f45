"""Reads the functions that a project has registered on the SDK's `Auth` object."""

from collections.abc import Callable
from typing import Any

from langgraph_sdk import Auth


def authenticate_function(auth: Auth) -> Callable[..., Any] | None:
    return auth._authenticate_handler


def handler_for(auth: Auth, resource: str, action: str) -> Callable[..., Any] | None:
    """The most specific `@auth.on` handler. It is the only one that runs."""
    for key in ((resource, action), (resource, "*"), ("*", action), ("*", "*")):
        if registered := auth._handlers.get(key):
            return registered[-1]
    return auth._global_handlers[-1] if auth._global_handlers else None
