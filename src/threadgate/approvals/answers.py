"""What a decision hands to the paused node, whether a value can fit, and whether it means no."""

import re
from contextlib import suppress
from typing import Any

import jsonschema
import referencing
from referencing.exceptions import Unresolvable

from threadgate.approvals import agent_inbox
from threadgate.approvals.records import ApprovalRecord
from threadgate.db.changes import GateSource
from threadgate.errors import InvalidRequest

_DEFAULT_REJECTION = "A reviewer rejected this tool call. Do not try it again."


def is_tool_review(source: GateSource | None, node: str, asked: Any, response_schema: Any) -> bool:
    """Whether LangChain's HumanInTheLoopMiddleware asked, which itself keeps a rejected tool from running."""
    if source:
        return source.by_middleware
    # With no source, only what the graph's own code sets can tell: the node's name, or a schema for the answer.
    per_call = isinstance(asked, dict) and asked.get("type") == "tool_approval" and response_schema is not None
    return per_call or (node.startswith("HumanInTheLoopMiddleware") and isinstance(asked, dict))


def reviews_tools(approval: ApprovalRecord) -> bool:
    return is_tool_review(approval.source, approval.node, approval.value, approval.response_schema)


def approving(approval: ApprovalRecord) -> Any:
    """A plain yes, in the shape that the node asks for."""
    if reviews_tools(approval):
        return _for_each_call(approval.value, {"type": "approve"})
    accepted = agent_inbox.accepting(approval.value)
    if not accepted or misfit(approval, accepted):
        return True
    if not agent_inbox.offers_accept(approval.value):
        raise InvalidRequest(f"{approval.node} does not take a plain yes. Send a value that its config allows.")
    return accepted


def as_read_by_node(approval: ApprovalRecord, answer: Any) -> Any:
    is_foreign = reviews_tools(approval) and agent_inbox.is_answer(answer)
    return agent_inbox.for_middleware(approval.value, answer) if is_foreign else answer


def as_voted_before(approval: ApprovalRecord, answer: Any) -> Any:
    """Votes count together only if they are equal, and a plain yes has two forms."""
    votes = (answer, approval.decision_value)
    agree = all(agent_inbox.accepts_as_asked(one, approval.value) for one in votes)
    return approval.decision_value if agree else answer


def rejecting(approval: ApprovalRecord, comment: str | None) -> Any:
    """The middleware's reject decision. None if the node has no way to be told."""
    if not reviews_tools(approval):
        return None
    answer = _for_each_call(approval.value, {"type": "reject", "message": comment or _DEFAULT_REJECTION})
    return None if misfit(approval, answer) else answer


def means_no(approval: ApprovalRecord, answer: Any) -> bool:
    to_middleware = reviews_tools(approval)
    if to_middleware and "action_requests" not in approval.value and isinstance(answer, dict) and "type" in answer:
        answer = [answer]  # asked about one call, the middleware reads this `type` and no other key
    return is_no(answer, to_middleware=to_middleware)


def is_no(answer: Any, *, to_middleware: bool = False) -> bool:
    """Whether the answer is `false`, Agent Inbox's ignore, or the middleware's reject of every call."""
    parts = answer.get("decisions", [answer]) if isinstance(answer, dict) else answer
    if not (isinstance(parts, list) and parts):
        return answer is False
    refusals = ("ignore", "reject", "respond") if to_middleware else ("ignore", "reject")
    return all(isinstance(part, dict) and part.get("type") in refusals for part in parts)


def check_fit(approval: ApprovalRecord, answer: Any) -> None:
    if reason := misfit(approval, answer):
        raise InvalidRequest(f"The value does not fit what {approval.node} asked for: {reason}")


def misfit(approval: ApprovalRecord, answer: Any) -> str | None:
    if not approval.is_asked_by_node:
        no_node = "no node would see this answer. To refuse, reject it at /approvals/{id}/decision."
        return no_node if means_no(approval, answer) else None
    for schema in (approval.response_schema, _review_schema(approval.value) if reviews_tools(approval) else None):
        if isinstance(schema, dict):
            # An empty registry, so that a $ref is never fetched.
            validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
            with suppress(re.error, Unresolvable):  # a pattern or a $ref that only the node itself can check
                if error := jsonschema.exceptions.best_match(validator.iter_errors(answer)):
                    rule = f"{error.validator}: {str(error.validator_value)[:200]}"
                    return f"value{error.json_path.removeprefix('$')} must satisfy {rule}."
    return None


def _for_each_call(asked: Any, decision: dict[str, Any]) -> Any:
    """The middleware asks about a message's calls together, or about each by itself."""
    return {"decisions": [decision] * len(asked["action_requests"])} if "action_requests" in asked else decision


def _review_schema(asked: Any) -> dict[str, Any]:
    if "action_requests" not in asked:
        return _decision_schema(None)
    decisions = [_decision_schema(rules.get("allowed_decisions")) for rules in asked["review_configs"]]
    count = len(asked["action_requests"])
    listed = {"type": "array", "prefixItems": decisions, "items": _decision_schema(None)}
    return {
        "type": "object",
        "required": ["decisions"],
        "properties": {"decisions": listed | {"minItems": count, "maxItems": count}},
    }


def _decision_schema(allowed: list[str] | None) -> dict[str, Any]:
    action = {"type": "object", "required": ["name", "args"], "properties": {"args": {"type": "object"}}}
    return {
        "type": "object",
        "required": ["type"],
        "properties": {"type": {"enum": allowed or ["approve", "edit", "reject", "respond"]}, "edited_action": action},
        "allOf": [
            {"if": {"properties": {"type": {"const": kind}}, "required": ["type"]}, "then": {"required": [field]}}
            for kind, field in (("edit", "edited_action"), ("respond", "message"))
        ],
    }
