"""The gateway's side of `threadgate.graph`, for one attempt at a run."""

import asyncio
import dataclasses
from collections import defaultdict
from typing import Any

from threadgate.checkpoints.reader import Checkpoints
from threadgate.children.calls import Children
from threadgate.db.changes import EffectRow
from threadgate.db.pool import until_available
from threadgate.encoding import fingerprint
from threadgate.errors import NeedsCheckpoints, OutcomeUnknown, UnstorableValue
from threadgate.graph.host import Call, ChildFailed, Effect
from threadgate.langgraph_adapter.door import NotApproved
from threadgate.logs import current_ids
from threadgate.waiting import on_loop
from threadgate.worker.handle import ChildWaits, RunHandle


class RunHost:
    def __init__(self, run: RunHandle, waits: ChildWaits, checkpoints: Checkpoints, children: Children) -> None:
        self._run, self._waits, self._children = run, waits, children
        self._db, self._serde = checkpoints.db, checkpoints.serde
        self._loop = asyncio.get_running_loop()
        self._calls: dict[str, tuple[object, int]] = {}
        self._started: set[str] = set()
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def identity(self) -> dict[str, Any]:
        spec = self._run.spec
        actor, ids = spec.request.actor, spec.invocation(self._run.door.approved_by).ids
        return {name: ids.get(name) for name in ("session_id", "thread_id", "run_id", "approved_by")} | {
            "tenant_id": actor.tenant_id,
            "user_id": actor.identity,
            "request_id": current_ids().request_id or ids["request_id"],
            "roles": frozenset(actor.roles),
            "permissions": frozenset(actor.permissions),
            "parent_thread_id": spec.parents.get("parent_thread_id"),
        }

    def answer_to_doubt(self, effect_id: str, interrupt_id: str) -> Any:
        if effect_id in self._started and self._works_for_parent():
            raise OutcomeUnknown  # the parent's reviewers decide first whether their work is repeated
        return self._run.answers.get(interrupt_id)

    def count_call(self, name: str, attempt: object) -> int:
        earlier, count = self._calls.get(name, (None, 0))
        count = count if earlier is attempt else 0
        self._calls[name] = attempt, count + 1
        return count

    async def read_effect(self, effect_id: str) -> Effect:
        return await on_loop(self._loop, self._read(effect_id))

    async def write_effect(self, effect_id: str, effect: Effect) -> None:
        await on_loop(self._loop, self._write(effect_id, effect))

    async def run_child(self, call: Call) -> Any:
        async def run() -> Any:
            async with self._turns[call.key]:
                address = await self._finished_child(call)
            return await until_available(
                lambda: self._children.values_at(self._run, self._waits, call.graph_id, *address)
            )

        return await on_loop(self._loop, run())

    async def _finished_child(self, call: Call) -> tuple[str, str]:
        """Run the child to its end, and return the ids of its thread and checkpoint.

        Only the ids are kept, because the values grow with every turn of the child.
        """
        effect_id, door = f"child:{call.id}", self._run.door
        effect = await self._read(effect_id)
        # After the ids: "approved" if the child was, and the fingerprint of its input unless 0.1 started it.
        thread_id, checkpoint_id, *notes = effect.result or (None, None)
        approved, given = "approved" in notes, fingerprint(call.input)
        sent = next((note for note in notes if note != "approved"), given)

        async def require_same_input(was_decided: bool) -> None:
            if sent != given and await self._children.vouches_for_input(self._run, call, was_decided=was_decided):
                raise ChildFailed(str(thread_id), "input_changed")

        if approved and door.authority is None:
            raise NotApproved  # an earlier run has taken this approval on, and its work was rolled back
        if thread_id and checkpoint_id:
            await require_same_input(approved)
            return thread_id, checkpoint_id
        await self._run.watchdog.confirm()
        if thread_id is None:  # recorded first, so that a child that is deleted is missed, and not made anew
            thread_id = await self._children.thread(self._run, call)
            effect = dataclasses.replace(effect, done=True, result=[thread_id, None, sent])
            await self._write(effect_id, effect)

        async def hand_down_once(brings_input: bool) -> None:
            """One decision starts a call's child once. A decision to repeat the work clears the doubt."""
            nonlocal effect, sent
            if door.authority and effect.in_doubt:
                # Only the thread whose reviewers decided can ask them again.
                raise ChildFailed(thread_id, "outcome_unknown") if self._works_for_parent() else NotApproved
            if brings_input and sent != given:
                effect, sent = dataclasses.replace(effect, done=True, result=[thread_id, None, given]), given
                await self._write(effect_id, effect)
            if door.authority:
                effect = dataclasses.replace(effect, tries=effect.tries + 1, in_doubt=True)
                await self._write(effect_id, effect)

        checkpoint_id, authority = await self._children.run(self._run, self._waits, thread_id, call, hand_down_once)
        await require_same_input(authority is not None)
        if authority:
            door.take_on(authority)
        result = [thread_id, checkpoint_id, *["approved"] * bool(authority), sent]
        await self._write(effect_id, Effect(effect.tries, done=True, result=result))
        return thread_id, checkpoint_id

    def _works_for_parent(self) -> bool:
        """Whether this is a child thread that does part of its parent's approved work."""
        authority = self._run.door.authority
        return bool(self._run.spec.parents and authority and authority.inherited_from)

    async def _read(self, effect_id: str) -> Effect:
        if not self._run.keeps_checkpoints:
            raise NeedsCheckpoints
        await self._run.writer.commit()  # a task's id lasts only once its checkpoint does
        query = "SELECT * FROM effects WHERE thread_id = %(thread_id)s AND effect_id = %(effect_id)s"
        key = {"thread_id": self._run.spec.thread_id, "effect_id": effect_id}
        row = await until_available(lambda: self._db.fetch_one(query, key))
        if row is None or row["type"] is None:
            return Effect(row["tries"], row["in_doubt"], inherited=row["inherited"]) if row else Effect()
        return Effect(row["tries"], row["in_doubt"], True, self._serde.loads_typed((row["type"], row["result"])))

    async def _write(self, effect_id: str, effect: Effect) -> None:
        try:
            kind, data = self._serde.dumps_typed(effect.result) if effect.done else (None, None)
        except Exception as error:
            raise UnstorableValue("The result of once() cannot be stored.") from error
        if effect.in_doubt:
            await self._run.watchdog.confirm()
            self._started.add(effect_id)
        self._run.writer.changes.effects[effect_id] = EffectRow(effect_id, effect.tries, effect.in_doubt, kind, data)
        await self._run.writer.commit()
