"""The routes that show who a caller is, and let an administrator block users and sessions."""

from typing import Annotated, Any, Literal

from fastapi import Response

from threadgate.auth.blocks import BlockList
from threadgate.auth.caller import Caller, Permission
from threadgate.auth.models import Identity
from threadgate.errors import InvalidRequest
from threadgate.fields import Name
from threadgate.http.guards import Admin, caller_with
from threadgate.http.parts import Provided
from threadgate.http.responses import no_content, reply
from threadgate.http.routing import guarded_router
from threadgate.observability import audit

router = guarded_router("identity")
admin_router = guarded_router("admin")
Blockable = Literal["users", "sessions"]


@router.get("/caller", response_model=Identity)
async def get_identity(caller: Annotated[Caller, caller_with(*Permission)]) -> Response:
    """The token as the gateway reads it, after claim mapping and the roles of threadgate.toml."""
    permissions = [permission for permission in Permission if permission in caller.permissions]
    return reply(
        caller.key() | {"session_id": caller.session_id, "permissions": permissions, "roles": sorted(caller.roles)}
    )


@admin_router.get("/admin/blocks", response_model=list[dict[str, Any]])
async def list_blocks(admin: Admin, blocks: Provided[BlockList]) -> Response:
    return reply(await blocks.of_tenant(admin))


@admin_router.put("/admin/blocks/{kind}/{name:path}", status_code=204)
async def block(admin: Admin, kind: Blockable, name: Name, blocks: Provided[BlockList]) -> Response:
    """When this answers, every replica refuses the user or session, and their streams send nothing more."""
    if name == (admin.user_id if kind == "users" else admin.session_id):
        raise InvalidRequest("Blocking yourself would leave you unable to undo it.")
    await blocks.change(admin, kind[:-1], name, True, audit.entries("blocked", kind=kind[:-1], name=name))
    return no_content()


@admin_router.delete("/admin/blocks/{kind}/{name:path}", status_code=204)
async def unblock(admin: Admin, kind: Blockable, name: Name, blocks: Provided[BlockList]) -> Response:
    await blocks.change(admin, kind[:-1], name, False, audit.entries("unblocked", kind=kind[:-1], name=name))
    return no_content()
