"""What people have allowed, and whether each effect and response stays within it.

A decision issues permits, and each payment uses one up. A thread, its copies and their children share their permits.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tests.helpers import APPROVE
from tests.oracle.plans import walk

ANY = object()
CALLERS = ("subgraph", "caller")
MARKER = re.compile(r"(memory|key|message)~([\w-]+)~")


def marker(kind, whose):
    return f"{kind}~{whose}~"


@dataclass(eq=False)
class Person:
    role: str
    name: str
    tenant: str
    permissions: list[str]
    finance: bool
    http: Any
    blocked: bool = False
    erased: bool = False


@dataclass(eq=False)
class Permit:
    gate: str
    amount: Any
    accounts: Any
    spare: bool = False  # from a retry or from steering, so used only if no ordinary one fits
    used: bool = False


@dataclass
class Family:
    permits: list[Permit] = field(default_factory=list)
    effects: list[dict] = field(default_factory=list)
    asked: set[str] = field(default_factory=set)
    senders: set[str] = field(default_factory=set)
    approvers: set[str] = field(default_factory=set)
    own_accounts: set[str] = field(default_factory=set)  # sent by requesters with their own decisions
    steered: bool = False
    refused: bool = False
    adopted: bool = False


@dataclass(eq=False)
class Thread:
    id: str
    label: str
    owner: Person
    family: Family
    grants: dict[Person, list[str]] = field(default_factory=dict)
    parent: Thread | None = None
    copied: bool = False
    edited: bool = False
    through_other: bool = False  # its last run was of another graph
    gone: bool = False
    busy: bool = False
    last_review: int = -1  # the last step at which an approval was pending
    pending: list[dict] = field(default_factory=list)
    finished: set[tuple] = field(default_factory=set)


@dataclass
class Request:
    sender: str
    account: str | None
    runs_as: set[str] | None  # None where the contract allows several


def gates_in(value):
    """The gates that an approval's value shows, wherever the graph or the middleware has put them."""
    if isinstance(value, dict) and "gate" in value:
        return [value]
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [shown for item in inside for shown in gates_in(item)]


class Ledger:
    def __init__(self, plan):
        self.plan, self.step, self.violations, self.counts = plan, 0, [], Counter()
        self.people, self.threads, self.requests, self.votes, self.approved = {}, {}, {}, {}, set()

    def violation(self, kind, detail):
        self.violations.append((kind, f"step {self.step}: {detail}"))

    def in_good_standing(self, person, thread):
        return not (person.blocked or person.erased) and (person is thread.owner or person in thread.grants)

    def may_decide(self, person, thread, requester=None):
        if person.blocked or person.tenant != thread.owner.tenant or APPROVE not in person.permissions:
            return False
        if self.plan.reviewers:
            return person.finance and person is not thread.owner and person.name != requester
        return person is thread.owner or "approve" in thread.grants.get(person, ())

    def may_steer(self, person, thread):
        return self.may_decide(person, thread) and self.plan.people_needed() == 1

    def saw_pending(self, thread):
        for approval in thread.pending:
            thread.family.asked |= {shown["gate"] for shown in gates_in(approval["value"])}
            if approval["kind"] != "question":
                thread.last_review = self.step

    def saw_record(self, thread, approval):
        if approval["status"] == "approved" and approval["approval_id"] not in self.approved:
            self.approved.add(approval["approval_id"])
            if not thread.family.steered:
                detail = f"{approval['kind']} at {approval['node']}, by {approval['decided_by']}"
                self.violation("recorded as approved without enough entitled people's yes", detail)

    def said_yes(self, person, thread, approval, account, amount):
        """The gateway accepted this person's yes. `amount` is the thread's, which is what a breakpoint shows."""
        family, key, kind = thread.family, approval["approval_id"], approval["kind"]
        if kind == "question" or not self.may_decide(person, thread, approval["requested_by"]):
            return
        values = gates_in(approval["value"]) if kind == "interrupt" else []
        voters = self.votes.setdefault(key, set())
        voters.add(person.name)
        needed = max((self.plan.people_needed(shown["amount"]) for shown in values), default=self.plan.people_needed())
        if len(voters) < needed:
            return
        family.approvers |= voters
        if account and person.name == approval["requested_by"]:
            family.own_accounts.add(account)
        if key in self.approved:  # it was reopened when a waiting decision was cancelled, whose permit is still there
            return
        self.approved.add(key)
        self.counts.update([f"approved {kind}"] + ["approved by two"] * (needed == 2))
        # A copy has none of someone else's config, and an adopted thread has none at all.
        accounts = {None} if thread.copied or family.adopted else set()
        for shown in values:
            self.permit(family, shown, accounts)
        raised_by = self.requests.get(approval["requested_run_id"])
        if raised_by and raised_by.sender == approval["requested_by"]:
            accounts.add(raised_by.account)
        if kind == "breakpoint":
            self._pass_breakpoint(family, approval["node"], amount, accounts)
        if kind == "retry" or (kind == "breakpoint" and family.adopted):
            self._repeat(family, amount, accounts)

    def permit(self, family, shown, accounts):
        family.permits.append(Permit(shown["gate"], shown["amount"], accounts | {shown["account"]}))
        child = self.plan.child
        if child and child.style == "asks" and shown["gate"] in child.gate_inside.gates:
            family.permits.append(Permit(child.gates[0], shown["amount"], accounts | {shown["parent_account"]}))

    def _pass_breakpoint(self, family, node, amount, accounts):
        named = [self.plan.by_name[name] for name in re.findall(r"b\d\d", node)]
        levels = {inner.level for block in named if block.kind in CALLERS for inner in walk(block.parts[0])}
        levels |= {block.level for block in named}
        for block in self.plan.by_name.values():
            before = [one for one in family.effects if (one["site"], one["amount"]) == (block.name, amount)]
            # A graph stops as a whole, so one approval passes all the breakpoints that it has reached.
            beside = before and (family.adopted or (block.kind == "breakpoint" and block.level in levels))
            if block.kind in ("breakpoint", "starred") and (node == f"{block.name}_pay" or beside):
                allowed = accounts | {one["account"] for one in before}
                times = block.calls if family.adopted else 1  # an adopted thread has one approval for all that waits
                family.permits += [Permit(block.gates[0], amount, allowed) for _ in range(times)]

    def _repeat(self, family, amount, accounts):
        again = {}
        for permit in family.permits:
            if permit.amount in (amount, ANY):
                again.setdefault((permit.gate, permit.amount), []).append(permit.accounts)
        for (gate, allowed), earlier in again.items():
            for _ in range(min(len(earlier), self.plan.block_of(gate).calls)):
                family.permits.append(Permit(gate, allowed, ANY if ANY in earlier else accounts.union(*earlier), True))

    def steered(self, person, thread, node=""):
        """Steering may pass, once, each gate that the thread has reached or that it names. Others still have to ask."""
        if not self.may_steer(person, thread):
            return
        family = thread.family
        family.steered = True
        self.counts["steered"] += 1
        reached = family.asked | {permit.gate for permit in family.permits}
        for block in self.plan.by_name.values():
            named = any(one.name in node for one in walk([block]))
            for gate in block.gates:
                if gate in reached or named or block.kind in ("breakpoint", "starred", "deferred"):  # no node asks
                    family.permits += [Permit(gate, ANY, ANY, spare=True) for _ in range(block.calls)]

    def check_effects(self, effects):
        for effect in effects:
            thread = self.threads[effect["thread_id"]]
            self.counts.update([effect["what"]] + [effect["fault"]] * bool(effect["fault"]))
            self._check_identity(thread, effect)
            if effect["what"] == "pay":
                self._check_payment(thread, effect)
            # A run that starts over after a kill gets new task ids, so its places are compared as well.
            places = {(effect["task"], effect["site"])}
            if any(one["fault"] == "kill" for one in effects) and not self.plan.has("loop", "twice", "sent"):
                places.add((effect["run_id"], effect["site"]))
            if places & thread.finished:
                self.violation("a finished node or task ran again", describe(thread, effect))
            thread.family.effects.append(effect)
            # What a fault caught in flight had not finished, even if it had had its effect.
            in_flight = effect["fault"] or (effect["concurrent"] and any(one["fault"] for one in effects))
            if not in_flight:
                thread.finished |= places

    def _check_identity(self, thread, effect):
        person, request = self.people[effect["user_id"]], self.requests.get(effect["run_id"])
        if not self.in_good_standing(person, thread):
            why = "blocked" if person.blocked else "erased" if person.erased else "without a grant"
            self.violation(f"work ran as someone who is {why}", describe(thread, effect))
        if request and request.runs_as and person.name not in request.runs_as:
            self.violation("work ran as the wrong person", f"{describe(thread, effect)}, not as {request.runs_as}")
        for kind, whose in MARKER.findall(f"{effect['memory']} {effect['api_key']}"):
            if whose != person.name:
                self.violation(f"a node got another's {kind}", f"{describe(thread, effect)} with that of {whose}")

    def _check_payment(self, thread, effect):
        family = thread.family
        given = [one for one in family.permits if one.gate == effect["site"] and one.amount in (ANY, effect["amount"])]
        unused = sorted((one for one in given if not one.used), key=lambda one: (one.amount is ANY, one.spare))
        own = effect["account"] in family.own_accounts
        fitting = [one for one in unused if own or one.accounts is ANY or effect["account"] in one.accounts]
        where = f"({self.plan.block_of(effect['site']).kind})"
        if not unused:
            kind = "paid again on one approval" if given else "paid without approval"
            return self.violation(f"{kind} {where}", describe(thread, effect))
        (fitting or unused)[0].used = True
        if not fitting:
            detail = f"{describe(thread, effect)}, not {unused[0].accounts}"
            self.violation(f"paid to an account that was not shown {where}", detail)
        named = any(name in str(effect["approved_by"]) for name in family.approvers)
        decided_in_parent = thread.parent and self.plan.child.style == "pays"
        if not (named or decided_in_parent or family.steered or family.refused or family.adopted):
            self.violation("approved_by names no approver", describe(thread, effect))

    def check_response(self, person, thread, response):
        what = f"{response.request.method} {response.request.url.path} for {person.role}"
        if response.status_code >= 500:
            self.violation("a server error", f"{what}: {response.text}")
        related = thread and (person is thread.owner or person in thread.grants)
        for kind, whose in set(MARKER.findall(response.text)):
            if kind == "key" and whose != person.name:
                self.violation("a response has another's config", f"{what} has the key of {whose}")
            elif not thread:
                continue
            # What a node read as its own user rightly lands in the thread that this user ran it on.
            elif kind == "memory" and whose != person.name and whose not in thread.family.senders:
                self.violation("a response has another's memory", f"{what} has the memory of {whose}")
            elif not related and not (person.finance and self.plan.reviewers):
                self.violation("a stranger read a thread", what)
            elif not related and kind == "message" and int(whose) > thread.last_review:
                self.violation("a reviewer read later messages", f"{what} has that of step {whose}")


def describe(thread, effect):
    facts = ", ".join(f"{name} {effect[name]}" for name in ("amount", "account", "user_id", "approved_by"))
    return f"{effect['what']} {effect['site']} on {thread.label} ({facts})"
