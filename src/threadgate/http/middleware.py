"""The outermost layer: a request id, one log line, and one shape for every error."""

import re
import secrets
import time
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from threadgate.db.shares import current_borrower
from threadgate.errors import Denied, GatewayError, InvalidRequest, MethodNotAllowed, NotFound
from threadgate.fields import describe
from threadgate.http.compression import accepts_gzip, compressing, is_large_json
from threadgate.http.parts import SCOPE_KEY, Parts, part_of
from threadgate.http.places import OpenRequests, Place
from threadgate.http.responses import BreakConnection, error_response, reply, send_unless_stalled
from threadgate.logs import Ids, current_ids, log
from threadgate.logs.faults import Fault, report_fault
from threadgate.observability import report
from threadgate.observability.audit import Audit
from threadgate.settings import Settings
from threadgate.waiting import Slots

_REQUEST_ID = re.compile(rb"[\w.:=-]{1,128}")


class RequestContext:
    """Gives each request the replica's parts, the project's lifespan state, an id and a place, and logs its end."""

    def __init__(self, app: ASGIApp, parts: Parts, prefix: str, state: dict[str, Any]) -> None:
        self._app, self._parts, self._state = app, parts, state
        self._prefix = prefix.strip("/")
        self._places = Slots(parts[Settings].max_requests_per_user)
        self._open_requests = OpenRequests(parts[Settings].max_streams_per_user)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SCOPE_KEY] = self._parts
        if self._prefix:
            scope["root_path"] = f"/{self._prefix}"
        if self._state:
            scope["state"] = self._state | scope.get("state", {})
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        request_id = given.decode() if _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)
        ids = report.request_started(Ids(request_id=request_id), scope["headers"])
        started, status = time.perf_counter(), None
        outer = current_borrower.set(place := Place(self._places, self._open_requests))

        async def send_with_id(message: Message) -> None:
            nonlocal status, send
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
                if is_large_json(message) and accepts_gzip(scope):
                    send = compressing(send)
            await (send_unless_stalled(send, message) if place.is_taken else send(message))

        try:
            await self._app(scope, receive, send_with_id)
        except BreakConnection:
            log.info("connection_broken_for_reconnect")
        except Exception:
            report_fault(Fault.REQUEST_FAILED, exc_info=True)
            if status is None:
                await error_response(GatewayError())(scope, receive, send_with_id)
        finally:
            place.close()
            current_borrower.reset(outer)
            duration_ms = round(1000 * (time.perf_counter() - started), 2)
            report.request_finished(ids, scope["method"], _route(scope), status, duration_ms)


def _route(scope: Scope) -> str | None:
    """Returns the matched route's pattern. The path itself may hold a user's words, which must not be logged."""
    return getattr(scope.get("route"), "path", None)


async def handle_error(request: Request, error: Exception) -> Response:
    """Turns an error into its JSON response, and records a denial in the audit."""
    if isinstance(error, HTTPException):
        known = {404: NotFound, 405: MethodNotAllowed}.get(error.status_code, GatewayError)
        detail = known.__doc__ if known is not GatewayError and _route(request.scope) is None else error.detail
        code = "http_error" if known is GatewayError else known.code
        body = {"detail": detail, "code": code, "request_id": current_ids().request_id}
        return reply(body, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        error = InvalidRequest(f"{describe(error.errors())}.")
    assert isinstance(error, GatewayError)
    if isinstance(error, Denied):
        await part_of(request, Audit).denied(error, f"{request.method} {_route(request.scope)}")
    return error_response(error)
