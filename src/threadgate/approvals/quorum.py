"""How many people an approval takes: `approvals_required` and `approval_rules` of the policy.

This is asked when the graph pauses, again with each reviewer's answer, and last when the run starts.
"""

from collections.abc import Iterator
from typing import Any

from threadgate.project.policy import ApprovalRule, GraphPolicy


def people_required(rules: GraphPolicy, asked: Any, *, reviews_tools: bool, answer: Any = True) -> int:
    """The strictest rule that applies to what was asked, or to what the answer would make of it."""
    stricter = [
        rule.approvals_required
        for rule in rules.approval_rules
        if not all(_is_within(rule, amount) for amount in _amounts(rule.field, asked, reviews_tools, answer))
    ]
    return max([rules.approvals_required, *stricter])


def _is_within(rule: ApprovalRule, amount: Any) -> bool:
    return isinstance(amount, int | float) and not isinstance(amount, bool) and amount <= rule.above


def _amounts(field: str, asked: Any, reviews_tools: bool, answer: Any) -> Iterator[Any]:
    """The field's values, and the answer itself if the graph could take it for the amount."""
    if not reviews_tools and _could_be_an_amount(answer):
        yield answer
    yield from _field_values(field, asked, reviews_tools, answer)


def _field_values(field: str, asked: Any, reviews_tools: bool, answer: Any) -> Iterator[Any]:
    """Each value that the field has in what was asked, or gets from the answer. None where it is missing."""
    subjects = [asked]
    if reviews_tools:
        calls = [*asked.get("action_requests", [asked]), *_values_of("edited_action", answer)]
        subjects = [call.get("args") if isinstance(call, dict) else None for call in calls if call]
    else:
        yield from _values_of(field, answer)
    yield from (subject.get(field) if isinstance(subject, dict) else None for subject in subjects)


def _could_be_an_amount(answer: Any) -> bool:
    """A graph may take a bare answer, such as 90 or "1,100", as the amount."""
    if isinstance(answer, list):
        return any(map(_could_be_an_amount, answer))
    return any(map(str.isdigit, str(answer))) if isinstance(answer, str | int | float) else False


def _values_of(field: str, answer: Any) -> Iterator[Any]:
    """At any depth, since only the graph knows where it looks."""
    if isinstance(answer, dict) and field in answer:
        yield answer[field]
    for part in answer.values() if isinstance(answer, dict) else answer if isinstance(answer, list) else ():
        yield from _values_of(field, part)
