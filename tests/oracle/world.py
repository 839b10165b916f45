"""The people and threads of one scenario: sends their requests, waits for the outcome, and tells the ledger."""

import contextlib
import random
import time

import httpx

from tests.helpers import ADMIN, APPROVE, CLERK, DELETE
from tests.oracle.effects import EffectLog
from tests.oracle.ledger import Family, Ledger, Person, Request, Thread, describe, gates_in, marker

EVERYTHING = [*CLERK, APPROVE, DELETE]
FULL_GRANT = ["run", "resume", "approve"]
PATIENCE = 30
OPTIONS = ("after_seconds", "multitask_strategy", "interrupt_before", "interrupt_after", "config")


class Stuck(Exception):
    """The scenario cannot go on."""


class World:
    def __init__(self, server, plan):
        self.server, self.plan, self.random = server, plan, random.Random(f"steps {plan.seed}")
        self.ledger, self.log, self.story = Ledger(plan), EffectLog(server.folder, plan.seed), []
        self.delayed, self.crons, self.amounts, self.followed, self._effects_read = {}, [], [], [], 0
        self._fault = None
        chance, clerk = self.random.random, [*CLERK, DELETE]
        owner_approves = chance() < (0.25 if plan.reviewers else 0.5)
        self.owner = self._person("owner", EVERYTHING if owner_approves else clerk, finance=owner_approves)
        grantee_approves = not plan.reviewers and (not owner_approves or chance() < 0.5)
        self.grantee = self._person("grantee", EVERYTHING if grantee_approves else clerk)
        self.reviewer = self._person("reviewer", EVERYTHING, finance=True)
        self.second = self._person("second", EVERYTHING, finance=True)
        self.insider = self._person("insider", EVERYTHING, finance=True)  # a reviewer with a grant, who can steer
        self.stranger = self._person("stranger", EVERYTHING)
        self.foreigner = self._person("foreigner", EVERYTHING, tenant="other")
        self.admin = self._person("admin", [ADMIN])
        # Every thread is shared with a watcher, who is never blocked and so can always say what is pending.
        watchers = [self._person(f"watcher_{name}", EVERYTHING, True, name) for name in ("home", "other")]
        self._watchers = {watcher.tenant: watcher for watcher in watchers}
        for person in (self.owner, self.grantee, self.reviewer, self.insider, self.stranger, self.foreigner):
            item = {"namespace": ["notes"], "key": "private", "value": {"text": marker("memory", person.name)}}
            person.http.put("/store/items", json=item).raise_for_status()

    def _person(self, role, permissions, finance=False, tenant="home"):
        name, tenant = f"{role}-{self.plan.seed}", f"{tenant}-{self.plan.seed}"
        http = self.server.gateway.client(name, tenant, permissions=permissions, roles=["finance"] * finance)
        self.ledger.people[name] = Person(role, name, tenant, permissions, finance, http)
        return self.ledger.people[name]

    def watcher(self, thread):
        return self._watchers[thread.owner.tenant]

    def tell(self, text):
        self.story.append(f"{self.ledger.step:3} {text}")

    def call(self, person, thread, method, path, body=None, **params):
        response = person.http.request(method, path, json=body, params=params)
        self.ledger.check_response(person, thread, response)
        return response

    def look(self, thread, path="", body=None, **params):
        """What the watcher gets at a path below the thread's, or None."""
        method = "GET" if body is None else "POST"
        response = self.watcher(thread).http.request(method, f"/threads/{thread.id}{path}", json=body, params=params)
        self.ledger.check_response(self.watcher(thread), thread, response)
        return response.json() if response.is_success else None

    def register(self, thread_id, owner, family=None, **more):
        thread = Thread(thread_id, f"T{len(self.ledger.threads)}", owner, family or Family(), **more)
        self.ledger.threads[thread_id] = thread
        return thread

    def share(self, thread):
        others = [self.grantee, self.insider, self.owner] if thread.owner.tenant == self.owner.tenant else []
        for person in [self.watcher(thread), *others]:
            if person is not thread.owner and not person.erased:
                path = f"/threads/{thread.id}/grants/{person.name}"
                self.call(thread.owner, thread, "PUT", path, {"permissions": FULL_GRANT}).raise_for_status()
                thread.grants[person] = FULL_GRANT
        return thread

    def new_thread(self, owner):
        response = self.call(owner, None, "POST", "/threads", {})
        return self.share(self.register(response.json()["thread_id"], owner)) if response.is_success else None

    def roots(self):
        return [thread for thread in self.ledger.threads.values() if not thread.gone and not thread.parent]

    def with_children(self, thread):
        root = thread.parent or thread
        return [root, *(one for one in self.ledger.threads.values() if one.parent is root and not one.gone)]

    def pending(self, thread):
        return [(one, approval) for one in self.with_children(thread) for approval in one.pending]

    def context(self, person):
        return {"account": f"{person.role}#{self.ledger.step}", "api_key": marker("key", person.name)}

    def arm(self, fault, after):
        self._fault = fault
        self.log.arm(fault, after)

    def submit(self, person, thread, what, path, body, runs_as=None):
        """Sends a request that may start a run. Says whether it was accepted; call `settle` next."""
        account = body.get("context", {}).get("account")
        options = [name for name in OPTIONS if name in body]
        extras = [f"{name}={body[name]}" for name in options]
        what = " ".join([f"{person.role} on {thread.label}: {what}", *extras, *[f"account={account}"] * bool(account)])
        self.ledger.step += 1
        try:
            response = self.call(person, thread, "POST", path, body)
        except httpx.TransportError:
            if self._fault != "kill":
                raise
            self.tell(f"{what} -> no answer")  # its run has reached the fuse, so it was accepted
            thread.family.senders.add(person.name)
            return True
        self.tell(f"{what} -> {response.status_code} {'' if response.is_success else response.json().get('code')}")
        if response.is_success:
            thread.family.senders.add(person.name)
            self.ledger.counts.update(f"with {name}" for name in options)
        if response.is_success and (run_id := response.json().get("run_id")):
            self.ledger.requests[run_id] = Request(person.name, account, runs_as)
            if "after_seconds" in body:
                self.delayed[run_id] = thread
            if person in (self.reviewer, self.second):
                self.followed.append((person, thread, run_id))
        return response.is_success

    def run(self, person, thread, what, runs_as=None, **body):
        body = {"assistant_id": self.plan.graph_id + "_child" * bool(thread.parent)} | body
        if thread.busy and not body.get("input"):
            # Queued, it would meet a state that its sender has not seen, and that the ledger cannot foresee.
            body["multitask_strategy"] = "reject"
        return self.submit(person, thread, what, f"/threads/{thread.id}/runs", body, runs_as)

    def settle(self, thread):
        """Waits until nothing more will happen by itself, and checks what did."""
        root, deadline, quiet = thread.parent or thread, time.monotonic() + PATIENCE, 0
        while True:
            with contextlib.suppress(httpx.TransportError):
                self._carry_out_fault(root)
                active = self._refresh(root)
                waits = any(one.pending or one in self.delayed.values() for one in self.with_children(root)[1:])
                # A parent that waits for its child looks like a run that is about to start, so look several times.
                quiet = quiet + 1 if set(active) == {(root, "pending")} and waits else 0
                if not active or quiet > 5:
                    self.log.disarm()
                    if not self._struck():
                        break
            if time.monotonic() > deadline:
                raise Stuck(f"{root.label} stays busy")
            time.sleep(0.015)
        self._fault = None
        self._refresh_approvals(root)
        self._check_effects()
        waiting = [f"{one['kind']} {one['node']}" for _, one in self.pending(root)]
        self.tell(f"      pending: {', '.join(waiting) or 'nothing'}")
        if not (waiting or root.gone):
            self._check_nothing_asks(root)

    def _check_nothing_asks(self, root):
        if self.look(root)["status"] == "idle" and any(
            task["interrupts"] for task in self.look(root, "/state")["tasks"]
        ):
            self.ledger.violation("a node asks, and there is nothing to decide", root.label)

    def _check_effects(self):
        effects = self.new_effects()
        for effect in effects:
            fault = f" and then: {effect['fault']}" if effect["fault"] else ""
            self.tell(f"      {describe(self.ledger.threads[effect['thread_id']], effect)}{fault}")
        self.ledger.check_effects(effects)
        for effect in effects:
            if effect["fault"] == "rollback":
                for thread in self.with_children(self.ledger.threads[effect["thread_id"]]):
                    thread.finished.clear()

    def new_effects(self):
        effects = self.log.read()[self._effects_read :]
        self._effects_read += len(effects)
        return effects

    def _struck(self):
        return self._fault and [one for one in self.log.read()[self._effects_read :] if one["fault"]]

    def _carry_out_fault(self, root):
        if not (struck := self._struck()):
            return
        fault, self._fault = self._fault, None
        if fault == "kill":
            self.server.revive()
        elif fault != "fail":
            path = f"/threads/{struck[0]['thread_id']}/runs/{struck[0]['run_id']}/cancel"
            action = "rollback" if fault == "rollback" else "interrupt"
            if not self.call(self.watcher(root), None, "POST", path, wait=1, action=action).is_success:
                self.call(root.owner, None, "POST", path, wait=1, action="interrupt")
        self.log.disarm()

    def _refresh(self, root):
        """The runs of a thread and its children that wait or run, other than those that were delayed on purpose."""
        active = self._active_runs(root)
        if self.plan.child and not root.gone:
            wanted = {"metadata": {"parent_thread_id": root.id}}
            for found in self.watcher(root).http.post("/threads/search", json=wanted).json():
                if found["thread_id"] not in self.ledger.threads:
                    self.register(found["thread_id"], root.owner, root.family, grants=root.grants, parent=root)
                active += self._active_runs(self.ledger.threads[found["thread_id"]])
            if active:
                self._refresh_approvals(root)
        return active

    def _active_runs(self, thread):
        runs = self.look(thread, "/runs", limit=100)
        thread.gone = runs is None
        unfinished = {run["run_id"]: run["status"] for run in runs or () if run["status"] in ("pending", "running")}
        active = [(thread, status) for run_id, status in unfinished.items() if run_id not in self.delayed]
        thread.busy = bool(active)
        return active

    def _refresh_approvals(self, root):
        for thread in self.with_children(root):
            records = []
            for kind in ({}, {"kind": "question"}):
                params = {"thread_id": thread.id, "limit": 200, **kind}
                records += self.call(self.watcher(root), thread, "GET", "/approvals", **params).json()
            pending = [record for record in records if record["status"] == "pending"]
            # In an order that does not depend on ids, so that a seed takes the same steps again.
            thread.pending = sorted(pending, key=lambda one: (one["node"], [s["gate"] for s in gates_in(one["value"])]))
            self.ledger.saw_pending(thread)
            for record in records:
                self.ledger.saw_record(thread, record)
