"""The routes of the thread-scoped protocol."""

from threadgate.api.routing import guarded_router

router = guarded_router("thread-scoped protocol")
