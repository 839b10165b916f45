"""The request as the gateway's routes see it, and the parameters that many of them take."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any

import orjson
from fastapi import Depends, Header, Request
from pydantic import AfterValidator
from starlette.datastructures import Headers, QueryParams

from threadgate.auth.claims import is_identifier
from threadgate.db.idempotency import IdempotencyKey
from threadgate.errors import InvalidRequest
from threadgate.fields import describe, require_uuid
from threadgate.http.bodies import parse_body, read_body
from threadgate.http.guards import authenticate
from threadgate.http.limits import RequestLimits
from threadgate.http.parts import RequestDependency, part_of

_NO_QUERY = QueryParams()


class JsonRequest(Request):
    """Gives FastAPI a body that was read and parsed within the limits. No body counts as `{}`."""

    parsed_body: Any = None
    # As it was before a project's auth handler changed it. Not in the scope, which lives as long as a stream does.
    sent_body: Any = None

    async def load_body(self) -> None:
        limits = part_of(self, RequestLimits)
        self.parsed_body = await parse_body(await read_body(self, limits.body_bytes) or b"{}", limits)
        self.sent_body = self.parsed_body
        self._body = b"{}"  # FastAPI only asks whether there is one, and a large one would be kept until the response

    async def json(self) -> Any:
        return self.parsed_body

    @cached_property
    def headers(self) -> Headers:
        """Leaves Content-Type out, so that FastAPI takes every body for JSON, as `curl -d` needs."""
        return Headers(raw=[header for header in self.scope["headers"] if header[0] != b"content-type"])

    @cached_property
    def query_params(self) -> QueryParams:
        """Leaves empty values out, which the Python SDK sends for "not given"."""
        given = self.scope["query_string"]
        return QueryParams([item for item in QueryParams(given).multi_items() if item[1]]) if given else _NO_QUERY


def invalid_request(errors: Sequence[Mapping[str, Any]]) -> InvalidRequest:
    """Words FastAPI's validation errors for the first part of the request that has any: path, query or body."""
    part = errors[0]["loc"][0]
    return InvalidRequest(f"{describe({**one, 'loc': one['loc'][1:]} for one in errors if one['loc'][0] == part)}.")


def uuid_named(name: str) -> AfterValidator:
    """Validates a path parameter as a UUID, and gives it in its canonical form."""
    return AfterValidator(lambda text: require_uuid(name, text))


class _IdempotencyKeyReader(RequestDependency):
    """The dependency that gives the Idempotency-Key header, tied to the caller, the path and the body."""

    async def __call__(
        self, request: Request, idempotency_key: Annotated[str | None, Header()] = None
    ) -> IdempotencyKey | None:
        key = request.headers.get("idempotency-key")  # the parameter only documents the header
        if not key:
            return None
        if not is_identifier(key):
            raise InvalidRequest("Idempotency-Key must be printable text of at most 256 characters.")
        assert isinstance(request, JsonRequest)
        caller, sent = await authenticate(request), [request.scope["path"], request.sent_body]
        digest = hashlib.sha256(orjson.dumps(sent, option=orjson.OPT_SORT_KEYS))
        return IdempotencyKey(caller.tenant_id, caller.user_id, key, digest.hexdigest())


OptionalIdempotencyKey = Annotated[IdempotencyKey | None, Depends(_IdempotencyKeyReader())]
