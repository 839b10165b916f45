"""The stored events of runs, for listeners of a run that executes elsewhere or has ended."""

from collections.abc import Sequence

import orjson

from threadgate.db.batch import Batcher, in_order
from threadgate.db.pool import Database, Row
from threadgate.streams.frames import Page, last_frames
from threadgate.streams.poller import Poller

_POLL_SECONDS = 0.1
_PAGE_ROWS = 50
_RUN_ENDED_OR_LOGGED_MORE = """
    coalesce((SELECT status FROM runs WHERE run_id = (key ->> 0)::uuid), 'deleted') NOT IN ('pending', 'running')
    OR (SELECT max(last_id) FROM run_events WHERE run_id = (key ->> 0)::uuid) > (key ->> 1)::bigint
"""


class EventLog:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._reader: Batcher[tuple[str, int, int], Row | None] = Batcher(self._read_many)
        self._poller = Poller(db, _RUN_ENDED_OR_LOGGED_MORE, _POLL_SECONDS)

    async def read(self, run_id: str, after_id: int, max_bytes: int) -> Page:
        """Reads the next frames and the run's status in one snapshot, so an empty page of an ended run is final."""
        self._poller.expect_changes()
        row = await self._reader.submit((run_id, after_id, max_bytes))
        if row is None:
            return Page(b"", after_id, run_is_over=True)
        if row["frames"]:
            # Ids within a row are consecutive, and only the first row can hold frames that were already sent.
            first, *others = row["frames"]
            return Page(b"".join([last_frames(first, row["ids"][0] - after_id), *others]), row["ids"][-1])
        if row["first_bytes"]:
            return Page(b"", after_id, too_large=row["first_bytes"])
        expired = after_id < row["last_event_id"] and not row["events_kept"]
        return Page(b"", after_id, row["status"] not in ("pending", "running"), expired)

    async def newest_id(self, run_id: str) -> int:
        (row,) = await self._db.fetch(
            """
            SELECT greatest((SELECT max(last_id) FROM run_events WHERE run_id = %(run_id)s),
                            (SELECT last_event_id FROM runs WHERE run_id = %(run_id)s), 0) AS newest
            """,
            {"run_id": run_id},
        )
        return int(row["newest"])

    async def wait(self, run_id: str, after_id: int, timeout: float) -> bool:
        """Returns True when the run may have ended, moved to this process, or logged an event after `after_id`."""
        return await self._poller.wait(run_id, after_id, timeout)

    def wake(self, run_id: str | None = None) -> None:
        """Wakes the listeners of one run, or of all runs, ahead of the next poll."""
        self._poller.wake(run_id)

    async def purge_once(self, keep_seconds: float, batch: int = 500) -> int:
        """Deletes the events of runs that ended over `keep_seconds` ago, and the pieces that only events held."""
        rows = await self._db.fetch(
            """
            WITH expired AS (
                UPDATE runs SET events_kept = false WHERE run_id = ANY (ARRAY(
                    SELECT run_id FROM runs WHERE events_kept AND updated_at < now() - make_interval(secs => %(keep)s)
                    ORDER BY updated_at LIMIT %(batch)s FOR NO KEY UPDATE SKIP LOCKED
                )) RETURNING run_id, thread_id
            ), purged AS (
                DELETE FROM run_events WHERE run_id = ANY (ARRAY(SELECT run_id FROM expired))
                RETURNING run_id, reference
            )
            SELECT thread_id, run_id IN (SELECT run_id FROM purged WHERE reference IS NOT NULL) AS had_pieces
            FROM expired
            """,
            {"keep": keep_seconds, "batch": batch},
        )
        for thread_id in {row["thread_id"] for row in rows if row["had_pieces"]}:
            await self._release_pieces(thread_id, keep_seconds)
        due = await self._db.fetch(
            """
            SELECT thread_id FROM threads
            WHERE collect_at <= now() AND open_runs = 0 AND (fence_held_until > now()) IS NOT TRUE LIMIT %(batch)s
            """,
            {"batch": batch},
        )
        for row in due:
            await self._release_pieces(row["thread_id"], 0)
        return len(rows) + len(due)

    async def _release_pieces(self, thread_id: str, patience: float) -> None:
        await self._db.fetch(
            "SELECT release_pieces(%(thread)s, %(seconds)s)", {"thread": thread_id, "seconds": patience}
        )

    async def _read_many(self, wanted: Sequence[tuple[str, int, int]]) -> list[Row | None]:
        rows = await self._db.fetch(
            f"""
            SELECT wanted.number, run.*, page.*
            FROM jsonb_array_elements(%(wanted)s::jsonb) WITH ORDINALITY AS wanted (key, number), LATERAL (
                SELECT status, last_event_id, events_kept, thread_id FROM runs WHERE run_id = (key ->> 0)::uuid LIMIT 1
            ) AS run, LATERAL (
                SELECT array_agg(last_id ORDER BY last_id) FILTER (WHERE fits) AS ids,
                    array_agg(CASE WHEN reference IS NULL THEN frames ELSE
                        overlay(frames PLACING whole(run.thread_id, reference) FROM reference_at + 1 FOR 0)
                    END ORDER BY last_id) FILTER (WHERE fits) AS frames, min(bytes)::bigint AS first_bytes
                FROM (
                    SELECT *, sum(length(frames) + coalesce(size_of(reference), 0)) OVER (ORDER BY last_id) AS bytes
                    FROM run_events WHERE run_id = (key ->> 0)::uuid AND last_id > (key ->> 1)::bigint
                    ORDER BY last_id LIMIT {_PAGE_ROWS}
                ) AS events, LATERAL (SELECT bytes <= (key ->> 2)::bigint AS fits) AS checked
            ) AS page
            """,
            {"wanted": orjson.dumps(wanted).decode()},
        )
        return in_order(rows, len(wanted))
