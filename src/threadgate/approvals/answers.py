"""What a decision hands to the paused node, and whether a value can fit."""

from typing import Any

import jsonschema
import referencing

from threadgate.approvals.records import Approval
from threadgate.errors import InvalidRequest

_DEFAULT_REJECTION = "A reviewer rejected this tool call. Do not try it again."


def is_tool_review(asked: Any) -> bool:
    """Whether an interrupt comes from LangChain's HumanInTheLoopMiddleware, in either of its modes."""
    return _is_batch(asked) or (isinstance(asked, dict) and asked.get("type") == "tool_approval")


def _is_batch(asked: Any) -> bool:
    return isinstance(asked, dict) and all(
        isinstance(asked.get(key), list) for key in ("action_requests", "review_configs")
    )


def _for_each_call(asked: Any, decision: dict[str, Any]) -> Any:
    return {"decisions": [decision] * len(asked["action_requests"])} if _is_batch(asked) else decision


def approving(approval: Approval) -> Any:
    return _for_each_call(approval.value, {"type": "approve"}) if is_tool_review(approval.value) else True


def rejecting(approval: Approval, comment: str | None) -> Any:
    """None if the node has no way to be told, so that its work has to be dropped."""
    if not is_tool_review(approval.value):
        return None
    answer = _for_each_call(approval.value, {"type": "reject", "message": comment or _DEFAULT_REJECTION})
    return None if _misfit(approval, answer) else answer


def rejects_every_call(approval: Approval, answer: Any) -> bool:
    if not is_tool_review(approval.value):
        return False
    decisions = answer["decisions"] if _is_batch(approval.value) else [answer]
    return all(decision["type"] in ("reject", "respond") for decision in decisions)


def check_fit(approval: Approval, answer: Any) -> None:
    if reason := _misfit(approval, answer):
        raise InvalidRequest(f"The value does not fit what {approval.node} asked for: {reason}")


def _misfit(approval: Approval, answer: Any) -> str | None:
    if approval.blocks:
        return "no node would see false. To refuse, reject it at /approvals/{id}/decision." if answer is False else None
    for schema in (approval.response_schema, _review_schema(approval.value)):
        if isinstance(schema, dict):
            # An empty registry, so that a $ref is never fetched.
            validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
            if error := jsonschema.exceptions.best_match(validator.iter_errors(answer)):
                rule = f"{error.validator}: {str(error.validator_value)[:200]}"
                return f"value{error.json_path.removeprefix('$')} must satisfy {rule}."
    return None


def _review_schema(asked: Any) -> dict[str, Any] | None:
    if not is_tool_review(asked):
        return None
    if not _is_batch(asked):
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
