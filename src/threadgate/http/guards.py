"""The dependencies that verify a request's token and its permissions."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.security import HTTPBearer
from starlette.authentication import AuthCredentials
from starlette.datastructures import Headers

from threadgate.auth.blocks import BlockList
from threadgate.auth.caller import Caller, Permission
from threadgate.auth.inner_call import inner_call
from threadgate.auth.project_auth import ProjectAuthenticator
from threadgate.auth.tokens import Authenticator
from threadgate.auth.user import private_fields, user_of
from threadgate.errors import InvalidToken
from threadgate.http.headers import ConfigurableHeaders
from threadgate.http.parts import RequestDependency, optional_part_of, part_of
from threadgate.logs import current_ids


async def authenticate(request: Request) -> Caller:
    """Returns the verified caller. The token and the block list are checked once for each request."""
    caller: Caller | None = request.scope.get("threadgate.caller")
    if caller:
        return caller
    ids = current_ids()
    if call := inner_call.get():  # whatever headers the project's code has sent
        caller = call.caller
        if call.run_id:
            ids.extra = (ids.extra or {}) | {"parent_run_id": call.run_id}
        _show_to_own_routes(request, caller)
    else:
        caller = await _verify_token(request)
    ids.tenant_id, ids.user_id, ids.session_id = caller.tenant_id, caller.user_id, caller.session_id
    if caller.fields or caller.headers:
        ids.keep_private({"fields": private_fields(caller.fields), "headers": caller.headers})
    await part_of(request, BlockList).check(caller)
    request.scope["threadgate.caller"] = caller
    return caller


async def _verify_token(request: Request) -> Caller:
    headers = request.headers
    # The Python SDK fills X-Api-Key from LangSmith's variables unasked, so Authorization has to win.
    scheme, _, token = (headers.get("authorization") or f"bearer {headers.get('x-api-key', '')}").partition(" ")
    token, tokens = token.strip() if scheme.lower() == "bearer" else "", part_of(request, Authenticator)
    if (project := optional_part_of(request, ProjectAuthenticator)) and not tokens.is_issuer_of(token):
        caller = await project.authenticate(request.scope)
        _show_to_own_routes(request, caller)
    elif token:
        caller = await tokens.authenticate(token, headers.get("x-session-id"))
    else:
        raise InvalidToken
    if configurable := optional_part_of(request, ConfigurableHeaders):
        caller = replace(caller, headers=configurable.chosen(Headers(scope=request.scope)))
    return caller


def _show_to_own_routes(request: Request, caller: Caller) -> None:
    """Sets `request.user`, and the `request.auth` that Starlette's `requires` reads."""
    request.scope["user"] = (caller.sign_in and caller.sign_in.user) or user_of(caller)
    request.scope["auth"] = AuthCredentials(caller.given_permissions())


class Guard(HTTPBearer, RequestDependency):
    """A dependency that gives the verified Caller, if the token has one of these permissions.

    Being an HTTPBearer puts the token into the OpenAPI document.
    """

    def __init__(self, *any_of: Permission) -> None:
        super().__init__(bearerFormat="JWT", scheme_name="HTTPBearer")
        self.any_of = any_of

    async def check(self, request: Request) -> Any:
        """Raises Denied, or returns what the route gets. It runs twice: before the body is read, and in FastAPI."""
        caller = await authenticate(request)
        if self.any_of:
            caller.require(*self.any_of)
        return caller

    async def __call__(self, request: Request) -> Any:  # type: ignore[override]
        return await self.check(request)


def caller_with(*any_of: Permission) -> Any:
    """Declares a parameter as the verified Caller, whose token has one of these permissions."""
    return Depends(Guard(*any_of))


async def public() -> None:
    """Declares that a route needs no token. It must show no tenant's data."""


CallerWithRead = Annotated[Caller, caller_with(Permission.READ)]
CallerWithRun = Annotated[Caller, caller_with(Permission.RUN)]
CallerWithDelete = Annotated[Caller, caller_with(Permission.DELETE)]
# Which of the three a run needs follows from what it would do: see approvals/rules.py.
CallerWhoStartsRuns = Annotated[Caller, caller_with(Permission.RUN, Permission.RESUME, Permission.APPROVE)]
Admin = Annotated[Caller, caller_with(Permission.ADMIN)]
