"""Takes a turn that is rolled back out of its child threads too, or their next result would bring it back."""

import asyncio
import dataclasses
import time
from contextlib import closing

from threadgate.approvals.position import locate
from threadgate.approvals.settling import Settlement
from threadgate.checkpoints.saver import FencedSaver
from threadgate.db.fence import fetch_fenced
from threadgate.db.pool import until_available
from threadgate.db.writer import ThreadWriter
from threadgate.logs import log
from threadgate.worker.services import RunServices
from threadgate.worker.spec import RunSpec

# Cancelled children get this long to end, and to record their tokens. Then they lose their fences.
_PATIENCE_SECONDS = 5
_BUSY = "SELECT 1 FROM threads WHERE thread_id = ANY ((family_of(%(thread_id)s))[2:]) AND open_runs > 0 LIMIT 1"
_ROLL_BACK = "SELECT thread_id, fence FROM roll_back_children(%(thread_id)s, %(fence)s, %(run_id)s)"


async def roll_back_children(services: RunServices, spec: RunSpec, writer: ThreadWriter) -> None:
    """The children have been cancelled already. It can be repeated."""
    if spec.kwargs.input is None:
        return  # the calling tasks outlive this run, and must find their results again rather than repeat the work
    db, key = services.checkpoints.db, {"thread_id": spec.thread_id}
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while await until_available(lambda: db.fetch(_BUSY, key)) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    for child in await fetch_fenced(db, writer, _ROLL_BACK, run_id=spec.run_id):
        try:
            await _settle(services, dataclasses.replace(spec, thread_id=child["thread_id"]), child["fence"])
        except Exception:  # its graph may not load, which must not keep the parent's run open
            log.warning("child_values_not_restored", child_thread_id=child["thread_id"], exc_info=True)


async def _settle(services: RunServices, spec: RunSpec, fence: int) -> None:
    with closing(ThreadWriter(services.committer, spec.thread_id, fence)) as writer:
        saver = FencedSaver(services.checkpoints, writer, {}, patient=True)
        saver.seal()
        async with services.open_last_writer(spec, saver) as graph:
            position = await locate(graph, spec.thread_id)
        if position:
            writer.changes.state = Settlement.at(position).thread_state(services.policy, saver.stored_json)
            await writer.commit()
