"""Runs a project's `@auth.on` handlers. They add refusals and filters to our own checks, and can lift none."""

import dataclasses
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import orjson
from langgraph_sdk import Auth
from starlette.authentication import AuthenticationError
from starlette.exceptions import HTTPException

from threadgate.auth.caller import Caller
from threadgate.auth.filters import check_filter
from threadgate.auth.user import user_of
from threadgate.encoding import dumps
from threadgate.errors import Denied, InvalidToken, NotAllowed
from threadgate.fields import canonical_uuid
from threadgate.langgraph_adapter.auth import handler_for
from threadgate.logs import current_ids

_REFUSED = "The project's auth handler refuses this."


class Handlers:
    def __init__(self, auth: Auth | None) -> None:
        self._auth, self.active = auth, auth is not None

    async def ask(self, caller: Caller, resource: Any, action: Any, value: dict[str, Any]) -> Caller:
        """Raises if the handler refuses. Returns the caller with the handler's filter. It may have changed `value`."""
        handler = handler_for(self._auth, resource, action) if self._auth else None
        if handler is None:
            return caller
        # A run's are under `kwargs`, a cron's under `payload`, and an assistant's at the top.
        holder = value.get("kwargs") or value.get("payload") or value
        current_ids().keep_private({name: holder[name] for name in ("config", "context") if holder.get(name)})
        permissions = caller.given_permissions()
        user: Any = caller.sign_in and caller.sign_in.user
        if user is None:
            user = dataclasses.replace(user_of(caller), permissions=permissions)
        context = Auth.types.AuthContext(permissions=permissions, user=user, resource=resource, action=action)
        with refusals(NotAllowed, _REFUSED):
            answer = await handler(ctx=context, value=value)
        if answer is False:
            raise NotAllowed(_REFUSED)
        if answer is None or answer is True or answer == {}:
            return caller
        if not isinstance(answer, dict):
            raise TypeError(f"The handler of {resource}.{action} must return None, a bool or a filter.")
        wanted = as_json(answer)
        check_filter(wanted)
        if wanted in (earlier := caller.filters.get(resource, ())):
            return caller
        return dataclasses.replace(caller, filters={**caller.filters, resource: (*earlier, wanted)})


@contextmanager
def refusals(failed_assertion: type[Denied], default_detail: str) -> Iterator[None]:
    """Turns the ways in which a project's auth code says no into our errors.

    Its own words may quote a credential or a message, so the log gets `default_detail`.
    """
    try:
        yield
    except AssertionError as error:
        raise failed_assertion(str(error) or default_detail, reason=default_detail) from None
    except AuthenticationError as error:
        raise NotAllowed(str(error), reason=default_detail) from None
    except (Auth.exceptions.HTTPException, HTTPException) as error:
        if denial := {401: InvalidToken, 403: NotAllowed}.get(error.status_code):
            raise denial(str(error.detail), reason=default_detail) from None
        raise HTTPException(error.status_code, error.detail, error.headers) from None


def as_json(value: Any) -> Any:
    return orjson.loads(dumps(value))


def as_id(text: str | None) -> uuid.UUID | str | None:
    """Handlers get ids as UUIDs. An adopted thread's id may not be one."""
    return uuid.UUID(canonical) if text and (canonical := canonical_uuid(text)) else text
