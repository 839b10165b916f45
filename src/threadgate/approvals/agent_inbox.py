"""The requests and answers of LangChain's Agent Inbox, whose answer is a list of `{"type": ..., "args": ...}`.

A client may have written either, so their shape only chooses the form of an answer. It never makes a yes of a no.
"""

from contextlib import suppress
from typing import Any

import orjson

_TYPES = ("accept", "edit", "response", "ignore")


def requests_in(asked: Any) -> list[dict[str, Any]]:
    """The parts of an interrupt's value that is written for Agent Inbox. None if it is not."""
    parts = asked if isinstance(asked, list) else [asked]
    is_request = (
        isinstance(one, dict) and isinstance(one.get("action_request"), dict) and isinstance(one.get("config"), dict)
        for one in parts
    )
    return parts if all(is_request) else []


def is_answer(answer: Any) -> bool:
    if not (isinstance(answer, list) and answer):
        return False
    return all(isinstance(one, dict) and one.get("type") in _TYPES for one in answer)


def accepting(asked: Any) -> list[dict[str, Any]]:
    return [{"type": "accept", "args": None} for _ in requests_in(asked)]


def offers_accept(asked: Any) -> bool:
    return all(one["config"].get("allow_accept", True) for one in requests_in(asked))


def for_middleware(asked: dict[str, Any], answer: list[dict[str, Any]]) -> Any:
    """The same answer in the words of HumanInTheLoopMiddleware, whose requests Agent Inbox shows too."""
    decisions = list(map(_decision, answer))
    return decisions[0] if "action_requests" not in asked and len(decisions) == 1 else {"decisions": decisions}


def _decision(part: dict[str, Any]) -> dict[str, Any]:
    kind, args = part["type"], part.get("args")
    if kind == "edit":
        action = args if isinstance(args, dict) else {}
        return {"type": "edit", "edited_action": {"name": action.get("action") or "", "args": action.get("args")}}
    if kind == "accept":
        return {"type": "approve"}
    return {"type": "reject"} | ({"message": args} if isinstance(args, str) else {})


def could_answer(answer: list[dict[str, Any]], asked: Any) -> bool:
    """False if the answer is to another request. An `accept` of an editable action repeats that action."""
    return all(
        _repeats(part["args"], action)
        for part, action in zip(answer, _actions_in(asked), strict=False)
        if part["type"] == "accept" and isinstance(part.get("args"), dict) and "action" in part["args"]
    )


def accepts_as_asked(answer: Any, asked: Any) -> bool:
    """Whether the answer is a plain yes, with or without the action repeated."""
    if not is_answer(answer) or len(answer) != len(requests_in(asked)):
        return False
    return all(
        part["type"] == "accept" and part.get("args") in (None, request["action_request"])
        for part, request in zip(answer, requests_in(asked), strict=True)
    )


def _actions_in(asked: Any) -> list[dict[str, Any]]:
    """What Agent Inbox shows of a request of its own kind, or of the middleware's."""
    if requests := requests_in(asked):
        return [one["action_request"] for one in requests]
    calls = asked.get("action_requests", [asked]) if isinstance(asked, dict) else None
    if not (isinstance(calls, list) and all(isinstance(one, dict) and {"name", "args"} <= one.keys() for one in calls)):
        return []
    return [{"action": one["name"], "args": one["args"]} for one in calls]


def _repeats(sent: dict[str, Any], action: dict[str, Any]) -> bool:
    sent_args, args = sent.get("args"), action.get("args")
    if isinstance(sent_args, dict) and isinstance(args, dict) and sent_args.keys() == args.keys():
        sent_args = {key: _from_form(one, args[key]) for key, one in sent_args.items()}
    return (sent["action"], sent_args) == (action.get("action"), args)


def _from_form(sent: Any, shown: Any) -> Any:
    """Decode a number or a list that a form has sent back as text."""
    if isinstance(sent, str) and not isinstance(shown, str):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(sent)
    return sent
