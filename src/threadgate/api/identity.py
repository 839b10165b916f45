"""Who a token says its bearer is."""

from typing import Annotated

from fastapi import Response
from pydantic import BaseModel

from threadgate.api.responses import reply
from threadgate.api.routing import caller_with, guarded_router
from threadgate.auth.caller import Caller, Permission

router = guarded_router("identity")


class Identity(BaseModel):
    tenant_id: str
    user_id: str
    session_id: str
    permissions: list[Permission]
    roles: list[str]


@router.get("/caller", response_model=Identity)
async def get_identity(caller: Annotated[Caller, caller_with(*Permission)]) -> Response:
    """The token as the gateway reads it, after claim mapping and the roles of threadgate.toml."""
    permissions = [permission for permission in Permission if permission in caller.permissions]
    return reply(
        caller.key() | {"session_id": caller.session_id, "permissions": permissions, "roles": sorted(caller.roles)}
    )
