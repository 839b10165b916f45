"""Streams that follow a thread from run to run."""

from threadgate.api.routing import guarded_router

router = guarded_router("threads")
