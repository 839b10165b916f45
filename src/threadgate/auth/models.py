"""The response of the identity route."""

from pydantic import BaseModel

from threadgate.auth.caller import Permission


class Identity(BaseModel):
    tenant_id: str
    user_id: str
    session_id: str
    permissions: list[Permission]
    roles: list[str]
