"""Graphs that use their user's credentials. They return digests, so that a test can look for the values elsewhere."""

import hashlib
import operator
from typing import Annotated, Any, TypedDict

from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from langgraph_sdk import get_client


class State(TypedDict, total=False):
    fail: bool
    used: Annotated[list[dict[str, Any]], operator.add]


def digest(value):
    return value and hashlib.sha256(value.encode()).hexdigest()[:8]


async def use(state, config):
    given = config["configurable"]
    user = given["langgraph_auth_user"]
    assert len(user) == len(dict(user))
    await FakeListChatModel(responses=["hi"]).ainvoke("hello")
    if state.get("fail"):
        raise ValueError(f"refused: {user.get('email')} {user.get('api_key')} {given.get('x-org')}")
    seen = {name: digest(given.get(name)) for name in ("github_token", "account", "x-org", "x-org-secret", "x-other")}
    seen |= {name: digest(getattr(user, name, None)) for name in ("email", "api_key", "display_name")}
    seen |= {"org": digest(user.org.name) if "org" in user else None, "tier": given.get("tier")}
    seen |= {"authorization": digest(given.get("authorization")), "user": user.identity}
    return {"used": [{name: value for name, value in seen.items() if value}]}


def unlock(state, config, runtime):
    given = config["configurable"]
    vault = given["langgraph_auth_user"].vault
    secrets = [one.get_secret_value() for one in (vault.text, given["team_key"], runtime.context["team_key"])]
    secrets.append(vault["keys"][0].get_secret_value().decode())
    if state.get("fail"):
        raise ValueError(f"refused: {secrets}")
    return {"used": [{"secrets": list(map(digest, secrets))}]}


def ask(state):
    interrupt("may I?")


def renew(state):
    interrupt("sign in again")


async def delegate(state):
    from threadgate.graph import child_thread

    return {"used": (await child_thread("use", "worker", {"fail": False}))["used"]}


async def call(state):
    return {"used": (await get_client().runs.wait(None, "use", input={"fail": False}))["used"]}


def line(*nodes):
    return StateGraph(State).add_sequence(nodes).add_edge(START, nodes[0].__name__).compile()


using, gated, renewing, delegating = line(use), line(ask, use), line(ask, renew, use), line(delegate)
calling, unlocking = line(call), line(ask, unlock)
