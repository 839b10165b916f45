"""Hands a route the objects that it names: `threads: Provided[Threads]`."""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import Depends, Request

SCOPE_KEY = "threadgate.parts"
# The long-lived objects of one replica, by their class.
Parts = dict[type, Any]


def by_class(objects: Iterable[object]) -> Parts:
    parts: Parts = {}
    for part in objects:
        if part is not None and parts.setdefault(type(part), part) is not part:
            raise TypeError(f"There are two of {type(part).__name__}, so a route could not say which it wants.")
    return parts


def part_of[T](request: Request, kind: type[T]) -> T:
    part: T = request.scope[SCOPE_KEY][kind]
    return part


def optional_part_of[T](request: Request, kind: type[T]) -> T | None:
    part: T | None = request.scope[SCOPE_KEY].get(kind)
    return part


class RequestDependency:
    """Marks a FastAPI dependency that shortcut.py may await with only the request and the path's raw parameters."""


class Provider(RequestDependency):
    """The dependency that gives the replica's one object of a class."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    async def __call__(self, request: Request) -> Any:
        return request.scope[SCOPE_KEY][self.kind]


@cache
def provider_of(kind: type) -> Provider:
    """Always the same object for a class, so that it can be a key of `app.dependency_overrides`."""
    return Provider(kind)


if TYPE_CHECKING:
    type Provided[T] = T
else:

    class Provided:
        """`Provided[Threads]` is short for `Annotated[Threads, Depends(provider_of(Threads))]`."""

        def __class_getitem__(cls, kind: type) -> Any:
            return Annotated[kind, Depends(provider_of(kind))]
