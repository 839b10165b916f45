"""How many people an approval takes, and whether its requester may be one of them.

`people_required` is asked when the graph pauses, again with each reviewer's answer, and last when the run starts.
To add a rule, give GraphPolicy its key and add that key to QUORUM_KEYS. The three public functions follow from there.
A rule that reads `Proposal.asked` must apply whenever it cannot find what it looks for, as `_exceeds` does.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from threadgate.project.invocation import User
from threadgate.project.policy import ApprovalRule, GraphPolicy


@dataclass(frozen=True, slots=True, kw_only=True)
class Proposal:
    """What is up for approval."""

    # Whose run reached the gate, with the roles that they had then. In a turn that was adopted, nobody knows their
    # roles or permissions, and both are empty. A rule that reads them must apply to that requester too.
    requester: User
    # The value of the interrupt, and whether that is a review of tool calls. At a retry, a breakpoint or an
    # effect in doubt, it is the gateway's own notice, and not the request that was first approved.
    asked: Any
    reviews_tools: bool
    # The approver's answer, which may change what was asked. Until there is one, a plain yes.
    answer: Any = True


@dataclass(frozen=True, slots=True)
class Requirement:
    """A proposal that this applies to takes so many people, of whom none is the requester."""

    people: int
    applies_to: Callable[[Proposal], bool]


def _for_every_request(rules: GraphPolicy) -> list[Requirement]:
    # Written out, even `approvals_required = 1` means someone else.
    is_set = "approvals_required" in rules.model_fields_set
    return [Requirement(rules.approvals_required, lambda _: True)] if is_set else []


def _by_amount(rules: GraphPolicy) -> list[Requirement]:
    return [Requirement(rule.approvals_required, partial(_exceeds, rule)) for rule in rules.approval_rules]


# The keys of GraphPolicy that say how many must approve, each with the function that reads it.
QUORUM_KEYS: dict[str, Callable[[GraphPolicy], list[Requirement]]] = {
    "approvals_required": _for_every_request,
    "approval_rules": _by_amount,
}
# The keys that say who may decide. `GraphPolicy.is_reviewer` and decisions.py apply them.
DECIDER_KEYS = ("reviewers",)


def people_required(rules: GraphPolicy, proposal: Proposal) -> int:
    """How many people must approve this proposal: the strictest requirement that applies to it, or else one."""
    return max((one.people for one in _requirements(rules) if one.applies_to(proposal)), default=1)


def most_people_required(rules: GraphPolicy) -> int:
    """The most people that any proposal could take. If that is more than one, nobody may steer the graph."""
    return max((one.people for one in _requirements(rules)), default=1)


def needs_other_people(rules: GraphPolicy) -> bool:
    """Whether a requester is barred from deciding or steering their own request."""
    return any(getattr(rules, key) for key in DECIDER_KEYS) or bool(_requirements(rules))


def _requirements(rules: GraphPolicy) -> list[Requirement]:
    return [one for read in QUORUM_KEYS.values() for one in read(rules)]


def _exceeds(rule: ApprovalRule, proposal: Proposal) -> bool:
    """Whether what was asked, or what the answer would make of it, is outside the rule's amount."""
    amounts = _amounts(rule.field, proposal.asked, proposal.reviews_tools, proposal.answer)
    return not all(_is_within(rule, amount) for amount in amounts)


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
    """Whether a graph could take this bare answer, such as 90 or "1,100", as the amount."""
    if isinstance(answer, list):
        return any(map(_could_be_an_amount, answer))
    return any(map(str.isdigit, str(answer))) if isinstance(answer, str | int | float) else False


def _values_of(field: str, answer: Any) -> Iterator[Any]:
    """Yield the field's values at any depth of the answer, since only the graph knows where it looks."""
    if isinstance(answer, dict) and field in answer:
        yield answer[field]
    for part in answer.values() if isinstance(answer, dict) else answer if isinstance(answer, list) else ():
        yield from _values_of(field, part)
