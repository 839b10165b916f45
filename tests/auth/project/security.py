"""An `auth` file. Its bearer token is the user as JSON, in hex. `langgraph dev` runs this file too."""

import json
import os
from pathlib import Path

from langgraph_sdk import Auth
from langgraph_sdk.cache import cache_get, cache_set
from pydantic import SecretBytes, SecretStr

auth = Auth()


class Account:
    def __init__(self, identity, email):
        self.identity, self.email, self.permissions = identity, email, ["staff"]

    @property
    def api_key(self):
        return f"key of {self.identity}"

    @property
    def plan(self):
        raise LookupError("Staff have no plan.")

    def domain(self):
        return self.email.partition("@")[2]


@auth.authenticate
async def authenticate(authorization, headers, path):
    token = (authorization or "").removeprefix("Bearer ")
    try:
        user = json.loads(bytes.fromhex(token))
    except ValueError:
        raise Auth.exceptions.HTTPException(401, "Who are you?") from None
    if isinstance(user, str):
        return user
    if (Path(os.environ["EFFECTS"]) / f"{user.get('key')}.revoked").exists():
        raise Auth.exceptions.HTTPException(403, "Revoked.")
    if user.get("crash"):
        raise RuntimeError(f"the provider did not like {token}")
    if key := user.get("cache_key"):
        user["email"] = await cache_get(key) or user["email"]
        await cache_set(key, user["email"])
    if key := user.get("vault"):
        user["vault"] = {"text": SecretStr(key), "keys": [SecretBytes(key.encode())]}
    if user.get("as_object"):
        return Account(user["identity"], user["email"])
    return (user.pop("scopes"), user) if "scopes" in user else user


def rule(ctx, value):
    """What the user's own `rules` say of this operation, or else the usual owner's label and filter."""
    if isinstance(ctx.user, Account):
        return ctx.user.domain() == "example.com" and "staff" in ctx.permissions
    rules = json.loads(ctx.user.get("rules", "{}"))
    said = rules.get(f"{ctx.resource}.{ctx.action}", rules.get("*", "owner"))
    if said == "assert":
        raise AssertionError("Not on your plan.")
    if said == "pay":
        raise Auth.exceptions.HTTPException(402, "Pay first.")
    if said == "echo":
        shown = {name: type(one).__name__ for name, one in value.items()}
        raise Auth.exceptions.HTTPException(418, json.dumps([ctx.resource, ctx.action, ctx.permissions, shown]))
    if said == "stamp":
        value.setdefault("metadata", {})["stamp"] = os.urandom(8).hex()
        return None
    if said != "owner":
        return said
    if ctx.resource == "store":
        value["namespace"] = (ctx.user.identity, *(value["namespace"] or ()))
        return None
    value.setdefault("metadata", {})["owner"] = ctx.user.identity
    return {"owner": ctx.user.identity}


@auth.on
async def anything(ctx, value):
    return rule(ctx, value)


@auth.on.threads.create_run
async def start_run(ctx, value):
    value["kwargs"]["config"]["configurable"]["tier"] = "from the handler"
    if vault := getattr(ctx.user, "vault", None):
        value["kwargs"]["config"]["configurable"]["team_key"] = SecretStr(vault["text"].get_secret_value()[::-1])
    if isinstance(ctx.user, Account) or not ctx.user.get("stamps_input"):
        return rule(ctx, value)
    value["kwargs"]["input"] = value["kwargs"]["input"] or {}
    return rule(ctx, value)
