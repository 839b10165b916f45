"""Ends a claimed run whose row cannot be decoded. No other attempt would fare better, and its thread waits for it."""

import secrets

from threadgate.content.writing import Content
from threadgate.db.changes import Finish
from threadgate.db.pool import Row
from threadgate.db.writer import ThreadWriter
from threadgate.errors import GatewayError
from threadgate.logs import Ids
from threadgate.logs.faults import Fault, report_fault
from threadgate.streams.feed import Feed
from threadgate.streams.frames import IDS_PER_ATTEMPT
from threadgate.worker.ending import error_json
from threadgate.worker.services import RunServices
from threadgate.worker.spec import Attempt

# How long a stateless run's error waits for its client.
_LINGER_SECONDS = 300


async def end_unreadable(services: RunServices, row: Row, cause: Exception) -> None:
    run_id, thread_id, attempt = str(row["run_id"]), row["thread_id"], Attempt.from_row(row)
    ids = Ids(None, None, None, thread_id, run_id, secrets.token_hex(16)).bind()
    report_fault(Fault.DISPATCH_FAILED, exc_info=cause)
    error = error_json(GatewayError("The stored run cannot be read. The server's log has the cause."), ids.request_id)
    writer = ThreadWriter(services.committer, thread_id, attempt.fence, run_id)
    feed = Feed(
        writer, Content(), attempt.last_event_id, max(attempt.last_event_id, attempt.breaks * IDS_PER_ATTEMPT) + 1
    )
    rolls_back, has_run = attempt.cancel == "rollback", attempt.attempt > 1
    try:
        if has_run:
            await services.cancel_children(writer)
        feed.add("error", error, hold=True)
        if rolls_back:
            writer.changes.roll_back = True
        writer.changes.finish = Finish(
            "error", error, feed.last_id, _LINGER_SECONDS, None, None, marks_thread_failed=has_run, delete=rolls_back
        )
        await writer.commit()
    except Exception:  # the worker finds it abandoned, and puts it back in the queue
        report_fault(Fault.RUN_NOT_RECORDED, exc_info=True)
    finally:
        writer.close()
