"""Retention: mark, wait, archive, check again under the thread's lock, delete."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from threadgate.checkpoints.pruning import keep_latest
from threadgate.checkpoints.rewriting import unless_damaged
from threadgate.db.pool import Database, Row
from threadgate.encoding import dumps
from threadgate.errors import ArchiveUnavailable, Unavailable
from threadgate.logs import log
from threadgate.retention.archive import Archive, explain
from threadgate.retention.marking import Findings, Marker
from threadgate.retention.rules import RECORD_IS_DUE, Rules
from threadgate.retention.snapshot import take_snapshots
from threadgate.settings import Settings
from threadgate.threads.queries import UNMARK

_LARGEST_BATCH = 250
_BATCHES_PER_SECOND = 10
_MARKING_PAUSE_SECONDS = 0.05
# Of stored threads held in memory at once, unless one alone is larger.
_ARCHIVE_BATCH_BYTES = 4 * 10**6
_CLAIM_SECONDS = 60


@dataclass(slots=True)
class SweepReport:
    findings: Findings = field(default_factory=Findings)
    deleted: int = 0
    pruned: int = 0
    # What the first thread that could not be deleted failed with.
    failure: Exception | None = None


class SweepProgress:
    """Receives a sweep's progress and ignores it. The command line's subclass prints it."""

    def found(self, thread: Row) -> None: ...
    def marked(self, findings: Findings) -> None: ...
    def handled(self, count: int) -> None: ...


class _Stopped(Exception):
    """The window has closed, or another sweep has taken over."""


def is_within(window: str | None, moment: datetime) -> bool:
    if window is None:
        return True
    start, end = window.split("-")
    now = moment.astimezone(UTC).strftime("%H:%M")
    return start <= now < end if start < end else not end <= now < start


class Sweeper:
    def __init__(self, db: Database, settings: Settings, rules: Rules | None, archive: Archive) -> None:
        self._db, self._settings, self._archive, self._complete = db, settings, archive, rules is not None
        self._rate = rate = settings.sweep_threads_per_second
        self._batch = max(1, min(_LARGEST_BATCH, int(rate / _BATCHES_PER_SECOND))) if rate else _LARGEST_BATCH
        self._marker = Marker(db, rules, settings.sweep_grace_seconds, _MARKING_PAUSE_SECONDS if rate else 0)
        self._rules = rules
        self._id = str(uuid.uuid4())
        self._scheduled = False

    async def sweep_if_due(self, interval_seconds: float) -> int:
        """Sweeps if no replica has done so in this interval. This is the server's chore."""
        if is_within(self._settings.sweep_window, datetime.now(UTC)) and await self._claim(interval_seconds):
            self._scheduled = True
            try:
                await self._sweep_and_record(SweepProgress())
            except _Stopped, ArchiveUnavailable:
                return 0  # the next sweep goes on from the marks
        return 0

    async def sweep_now(self, progress: SweepProgress, *, dry_run: bool = False) -> SweepReport:
        if dry_run:
            return await self._sweep(progress, dry_run=True)
        await self._claim(None)
        return await self._sweep_and_record(progress)

    async def _sweep_and_record(self, progress: SweepProgress) -> SweepReport:
        started = time.monotonic()
        try:
            report = await self._sweep(progress, dry_run=False)
        except _Stopped:
            await self._release()
            raise
        except Exception as error:
            failure = explain(error) if isinstance(error, ArchiveUnavailable) else type(error).__name__
            await self._release("failed_at = now(), failure = %(failure)s,", failure=failure)
            raise
        seconds = time.monotonic() - started
        success = "succeeded_at = now(), duration_seconds = %(seconds)s, failed_at = NULL, failure = NULL,"
        await self._release(success if self._complete else "", seconds=seconds)
        if self._scheduled and (report.deleted or report.pruned):
            log.info("swept", deleted=report.deleted, pruned=report.pruned, seconds=round(seconds, 3))
        return report

    async def _sweep(self, progress: SweepProgress, *, dry_run: bool) -> SweepReport:
        await self._archive.require_if_used()
        report = SweepReport()
        async for report.findings in self._marker.mark(dry_run=dry_run, on_found=progress.found):
            if not dry_run:
                await self._renew_claim()
        if dry_run:
            return report
        while await self._archive.remove_leftovers_once():
            await self._renew_claim()
        progress.marked(report.findings)
        async for threads in self._batches():
            started = time.monotonic()
            await self._renew_claim()
            for thread in threads:
                if thread["mark_reason"] == "keep_latest":
                    report.pruned += await self._prune(thread)
            for group in _groups([thread for thread in threads if thread["mark_reason"] != "keep_latest"]):
                await self._delete_each(group, report)
            progress.handled(len(threads))
            if self._rate:
                await asyncio.sleep(started + len(threads) / self._rate - time.monotonic())
        if self._rules and self._rules.cover_all_threads:
            query = f"DELETE FROM approvals WHERE deleted_thread_id IS NOT NULL AND {RECORD_IS_DUE}"
            await self._db.fetch(query, self._rules.parameter)
        if report.failure:
            raise report.failure
        return report

    async def _batches(self) -> AsyncIterator[list[Row]]:
        async for threads in self._marker.past_grace(with_sizes=self._archive.enabled):
            await self._renew_claim()
            for start in range(0, len(threads), self._batch):
                yield threads[start : start + self._batch]

    async def _delete_each(self, threads: list[Row], report: SweepReport) -> None:
        """Every sweep goes in the same order, so one thread that ended it would keep all later ones for ever."""
        try:
            report.deleted += await self._delete(threads)
        except Unavailable, ArchiveUnavailable:
            raise
        except Exception as error:
            if len(threads) > 1:
                for thread in threads:
                    await self._renew_claim()
                    await self._delete_each([thread], report)
            else:
                log.error("thread_not_swept", thread_id=threads[0]["thread_id"], exc_info=error)
                report.failure = report.failure or error

    async def _delete(self, threads: list[Row]) -> int:
        names: list[str] = []
        if self._archive.enabled:
            by_id = {thread["thread_id"]: thread for thread in threads}
            query = "SELECT root, archive_version(family_of(root)) AS version FROM unnest(%(roots)s::text[]) AS root"
            for row in await self._db.fetch(query, {"roots": list(by_id)}):
                by_id[row["root"]] = by_id[row["root"]] | {"version": row["version"]}
            snapshots = await take_snapshots(self._db, list(by_id))
            names = await self._archive.write(snapshots)
            threads = [
                by_id[snapshot.thread["thread_id"]] | {"object": name}
                for snapshot, name in zip(snapshots, names, strict=True)
            ]
        (row,) = await self._db.fetch(
            "SELECT delete_expired_threads(%(batch)s::jsonb) AS deleted", {"batch": dumps(threads).decode()}
        )
        if names:
            await self._archive.finish_writing(names)
        return len(row["deleted"])

    async def _prune(self, thread: Row) -> bool:
        row = await self._db.fetch_one(
            """
            SELECT family_of(thread_id) AS family FROM threads, activity_of(thread_id)
            WHERE thread_id = %(thread_id)s AND marked_for = active_at AND kept_for IS NULL
            """,
            thread,
        )
        if row is None or not all([await unless_damaged(one, keep_latest(self._db, one)) for one in row["family"]]):
            return False
        await self._db.fetch(
            f"UPDATE threads SET pruned_for = marked_for, {UNMARK} WHERE thread_id = %(thread_id)s", thread
        )
        return True

    async def _claim(self, interval_seconds: float | None) -> bool:
        """Claims the sweep. Without an interval it takes over, so a sweep by hand never waits for a killed one."""
        rows = await self._db.fetch(
            """
            UPDATE sweeps SET sweeper = %(id)s, busy_until = now() + make_interval(secs => %(claim)s)
            WHERE %(interval)s::float8 IS NULL OR coalesce(busy_until < now(), true)
              AND coalesce(greatest(succeeded_at, failed_at) + make_interval(secs => %(interval)s) <= now(), true)
            RETURNING 1
            """,
            {"id": self._id, "claim": _CLAIM_SECONDS, "interval": interval_seconds},
        )
        return bool(rows)

    async def _renew_claim(self) -> None:
        renewed = await self._db.fetch(
            "UPDATE sweeps SET busy_until = now() + make_interval(secs => %(claim)s)"
            " WHERE sweeper = %(id)s RETURNING 1",
            {"id": self._id, "claim": _CLAIM_SECONDS},
        )
        if self._scheduled and not (renewed and is_within(self._settings.sweep_window, datetime.now(UTC))):
            raise _Stopped

    async def _release(self, outcome: str = "", **values: object) -> None:
        await self._db.fetch(
            f"UPDATE sweeps SET {outcome} busy_until = CASE WHEN sweeper <> %(id)s THEN busy_until END",
            {"id": self._id, **values},
        )


def _groups(threads: list[Row]) -> Iterator[list[Row]]:
    group: list[Row] = []
    for thread in threads:
        if group and sum(one["bytes"] for one in (*group, thread)) > _ARCHIVE_BATCH_BYTES:
            yield group
            group = []
        group.append(thread)
    if group:
        yield group
