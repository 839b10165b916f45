"""The saver that graphs run on: the stock tables and formats, written through the thread's fence."""

import asyncio
import functools
import inspect
import time
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from datetime import UTC, datetime
from typing import Any, cast

import orjson
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, ChannelVersions, Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.constants import START
from langgraph.types import Interrupt
from psycopg.rows import DictRow

from threadgate.checkpoints.cold_threads import add_message_lists, stored_pieces
from threadgate.checkpoints.hot_threads import HotThread, Newest
from threadgate.checkpoints.inline import is_inline
from threadgate.checkpoints.message_lists import MessageList, is_message_list
from threadgate.checkpoints.reader import Checkpoints, ThreadReader
from threadgate.checkpoints.serde import storable
from threadgate.content.writing import MIN_BYTES, REFERENCE_TYPE
from threadgate.db.changes import BlobRow, CheckpointRow, GraphStamp, WriteRow
from threadgate.db.pool import Row
from threadgate.db.writer import ThreadWriter
from threadgate.errors import UnstorableValue
from threadgate.langgraph_adapter.callers import CALLER, caller_of, resuming_caller
from threadgate.langgraph_adapter.internals import ERROR, INTERRUPT, NO_WRITES, NULL_TASK_ID, RESUME, DeltaSnapshot
from threadgate.langgraph_adapter.pending_work import is_state_field

Writes = Sequence[tuple[str, Any]]
# How long finished work may wait for a commit that it can share.
_LINGER_SECONDS = 0.05
_MAX_CLOCK_SKEW_SECONDS = 60
# The channel of a write which says that the other writes of its checkpoint come from approved work.
APPROVED_WRITES = "__approved__"


class FencedSaver(ThreadReader):
    """Writing only queues rows on the writer. Whoever runs the graph calls `make_durable` before each task."""

    # LangGraph gives the copy of a checkpoint the same parent, from which its DeltaChannels are rebuilt.
    names_pruned_parents = True

    def __init__(
        self,
        checkpoints: Checkpoints,
        writer: ThreadWriter,
        labels: dict[str, Any],
        *,
        stamp: GraphStamp | None = None,
        hot: HotThread | None = None,
        is_wait: Callable[[str], bool] = lambda _: False,
        patient: bool,
    ) -> None:
        """`stamp` is stored on the thread with the first checkpoint. `hot` must be current under the writer's fence."""
        super().__init__(checkpoints, writer.thread_id, patient=patient)
        self.serde = cast(SerializerProtocol, checkpoints.serde)
        self.writer = writer
        self.newest_id: str | None = None
        self.touched = self.erased = False
        hot = hot or HotThread()
        self.content, self._message_lists, self._newest = hot.content, hot.message_lists, hot.newest
        # Why a value could not be stored. LangGraph may hide that error behind others.
        self.failure: Exception | None = None
        # With LangGraph's own keys, this is all of a checkpoint's metadata. The stock saver adds config, secrets too.
        self._labels = labels
        self._authority: dict[str, Any] = {}
        self._unmarked = self._sealed = False
        self._stamp = stamp
        self._results = self._durable_results = 0
        self._activity = 0
        self._inline: dict[str, tuple[Any, Any]] = {}
        self._blob_versions: dict[tuple[str, str], str] = {}
        # The root graph's stored values by channel and version, and the checkpoints that have pending writes.
        self._root_values: dict[tuple[str, str], list[bytes]] = {}
        self._with_writes: set[str] = set()
        # The CALLER of each checkpoint that has been read. An edit belongs to the call that it changes.
        self._callers: dict[str | None, str] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._interrupts: dict[tuple[str, str, str], tuple[Writes, str]] = {}
        # Whether an interrupt's id is that of a wait for a child thread. Stored, it would be taken for a gate.
        self._is_wait = is_wait

    @property
    def has_results(self) -> bool:
        return self._results > 0

    @property
    def is_durable(self) -> bool:
        """Whether every finished task is in the database. The input is not waited for: the run's row holds it."""
        return self._durable_results == self._results and not self.failure and not self._sealed

    def carry(self, authority: dict[str, Any]) -> None:
        """From here on, all that is stored bears these labels of approved work.

        A new checkpoint has them in its metadata. The one that the run goes on from gets them with its first result.
        """
        self._authority, self._unmarked = authority, bool(authority)

    def mark_checkpoint(self) -> None:
        """Store the authority on the root checkpoint that the run goes on from, unless it is there."""
        if self._unmarked and self.newest_id:
            self._unmarked = False
            # Under the run's own id, so that rolling one run back leaves the marks of the others.
            task_id = self.writer.run_id or str(uuid.uuid4())
            self._queue_writes(
                "", self.newest_id, task_id, "", [(APPROVED_WRITES, self._authority | {"at": time.time()})]
            )

    async def make_durable(self) -> None:
        if self._durable_results < self._results:
            await self.writer.commit()
        self._check()

    def as_hot_thread(self) -> HotThread:
        """What the next run may take for granted, once all that this saver has queued is committed."""
        is_complete = self._newest and self._newest.row.checkpoint_id not in self._with_writes
        return HotThread(self.content, self._message_lists, self._newest if is_complete else None)

    def write_interrupts(self) -> None:
        """Interrupts are held back until now, so that they commit together with their approval records."""
        held, self._interrupts = self._interrupts, {}
        for (namespace, checkpoint_id, task_id), (writes, task_path) in held.items():
            if any(channel == RESUME for channel, _ in writes):
                self.mark_checkpoint()
            self._queue_writes(namespace, checkpoint_id, task_id, task_path, writes)

    def forget_interrupts(self) -> None:
        self._interrupts.clear()

    def seal(self) -> None:
        """The graph is over. Nodes that outlive it cannot write, and its state is read only to be shown."""
        self._sealed = True
        self.serde = cast(SerializerProtocol, self._checkpoints.lenient_serde)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        await self._see_own_writes()
        saved = await super().aget_tuple(config)
        if saved is None:
            return None
        if (caller := resuming_caller(config)) and saved.metadata.get(CALLER, caller) != caller:
            async for own in self.alist(config, filter={CALLER: caller}, limit=1):
                saved = own
        address = saved.config["configurable"]
        if not address["checkpoint_ns"] and not config["configurable"].get("checkpoint_id"):
            self.newest_id = address["checkpoint_id"]
            # Ids come from the clock and the greatest is the newest, so a replica whose clock is behind must wait.
            ahead = (datetime.fromisoformat(saved.checkpoint["ts"]) - datetime.now(UTC)).total_seconds()
            if ahead > 0:
                await asyncio.sleep(min(ahead, _MAX_CLOCK_SKEW_SECONDS) + 0.001)
        for (namespace, checkpoint_id, task_id), (writes, _) in self._interrupts.items():
            if (namespace, checkpoint_id) == (address["checkpoint_ns"], address["checkpoint_id"]):
                replaced = {(task_id, channel) for channel, _ in writes}
                kept = [write for write in saved.pending_writes or () if write[:2] not in replaced]
                saved = saved._replace(pending_writes=kept + [(task_id, *write) for write in writes])
        return saved

    async def _newest_row(self, namespace: str) -> Row | None:
        if self._newest and not namespace and not self.touched:
            return self._newest.as_read(self.thread_id)
        row = await super()._newest_row(namespace)
        if row and not self.content.stored:
            self.content.stored.update(await self._attempt(lambda: stored_pieces(self._checkpoints.db, row)))
        return row

    async def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        await self._see_own_writes()
        async for saved in super().alist(config, **options):
            yield saved

    async def aget_delta_channel_history(self, **options: Any) -> Any:
        await self._see_own_writes()
        return await super().aget_delta_channel_history(**options)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        address = self._own(config)
        namespace = address["checkpoint_ns"]
        versions, blobs = checkpoint["channel_versions"], []
        # Another graph's fields. LangGraph passes their versions on, which keeps a blob but not an inline value.
        inline = {
            channel: value
            for channel, (version, value) in self._inline.items()
            if not namespace and channel not in checkpoint["channel_values"] and version == versions.get(channel, "")
        }
        for channel, value in checkpoint["channel_values"].items():
            if is_inline(value):
                inline[channel] = value
                continue
            if isinstance(value, DeltaSnapshot):
                inline[channel] = True  # the stock saver's marker
            # The stock saver may have kept an unchanged scalar inline, and then there is no blob of it yet.
            if channel in new_versions or isinstance(value, str | int | float):
                version = str(new_versions.get(channel) or versions[channel])
                if self._blob_versions.get((namespace, channel)) != version:
                    blobs.append((channel, version, *self._serialize(channel, value, is_current=True)))
        self._check()
        changes = self.writer.changes
        for channel, version, kind, data in blobs:
            self._blob_versions[namespace, channel] = version
            if not namespace:
                self._root_values[channel, version] = [channel.encode(), kind.encode(), data]
            stored = self._stored_form(f"values of {channel}", kind, data)
            changes.blobs[namespace, channel, version] = BlobRow(namespace, channel, version, *stored)
        document = orjson.Fragment(orjson.dumps({**checkpoint, "channel_values": inline}))
        caller = namespace and (caller_of(config) or self._callers.get(address.get("checkpoint_id")))
        called_by = {CALLER: caller} if caller else {}
        labels = orjson.Fragment(orjson.dumps({**metadata, **called_by, **self._labels, **self._authority}))
        row = CheckpointRow(namespace, checkpoint["id"], address.get("checkpoint_id"), document, labels)
        changes.checkpoints[namespace, checkpoint["id"]] = row
        self._wrote()
        if self._results:
            self._count_result()
        if namespace:
            self.mark_checkpoint()
            await self.make_durable()
        else:
            self.newest_id, self._unmarked = checkpoint["id"], False
            self._note_newest(row, versions)
            changes.stamp, self._stamp = changes.stamp or self._stamp, None
        return {
            "configurable": {"thread_id": self.thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint["id"]}
        }

    def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> Coroutine[Any, Any, None]:
        # Not a coroutine function: the rows must be queued before LangGraph reports the task as finished.
        try:
            address = self._own(config)
            self._accept_writes(address["checkpoint_ns"], address["checkpoint_id"], task_id, task_path, writes)
        except Exception as error:
            return _outcome(error)
        return _outcome(None)

    # LangGraph asks for it at every run.
    aput_writes.__signature__ = inspect.signature(aput_writes)  # type: ignore[attr-defined]

    def put_writes(self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = "") -> None:
        async def on_the_loop() -> None:
            await self.aput_writes(config, writes, task_id, task_path)

        asyncio.run_coroutine_threadsafe(on_the_loop(), self.loop).result()

    async def adelete_thread(self, thread_id: str) -> None:
        self._own({"configurable": {"thread_id": thread_id}})
        self.writer.changes.erase = self.erased = True
        self._newest = None
        await self.writer.commit()

    async def load_row(self, row: DictRow) -> CheckpointTuple:
        """Notes how the values are stored, for the checkpoints that follow."""
        namespace, versions = row["checkpoint_ns"], row["checkpoint"]["channel_versions"]
        for entry in row["channel_values"] or ():
            if entry[1] != b"empty":
                channel = entry[0].decode()
                self._blob_versions[namespace, channel] = str(versions[channel])
                if not namespace:
                    self._root_values[channel, str(versions[channel])] = entry
        if row["pending_writes"]:
            self._with_writes.add(row["checkpoint_id"])
        if namespace and CALLER in row["metadata"]:
            self._callers[row["checkpoint_id"]] = row["metadata"][CALLER]
        if not namespace:
            add_message_lists(self._message_lists, row)
            self._inline = {
                channel: (versions.get(channel), held)
                for channel, held in (row["checkpoint"].get("channel_values") or {}).items()
                if is_state_field(channel)
            }
        stored = row["channel_values"] or ()
        lists = {name.encode(): one for name, one in self._message_lists.items()}
        known = {name: lists[name] for name, _, data in stored if name in lists and lists[name].data is data}
        saved = await super().load_row(row | {"channel_values": [one for one in stored if one[0] not in known]})
        for name, one in known.items():
            value = one.unpack(lambda packed: self.serde.loads_typed(("msgpack", packed)))
            saved.checkpoint["channel_values"][name.decode()] = value
        return saved

    def _note_newest(self, row: CheckpointRow, versions: ChannelVersions) -> None:
        self._root_values = {key: one for key, one in self._root_values.items() if key[1] == str(versions.get(key[0]))}
        self._newest = Newest(row, list(self._root_values.values()))

    def _accept_writes(self, namespace: str, checkpoint_id: str, task_id: str, task_path: str, writes: Writes) -> None:
        self._check()
        channels = {channel for channel, _ in writes}
        if INTERRUPT in channels:
            writes = [
                (channel, self._for_people(value) if channel == INTERRUPT else value) for channel, value in writes
            ]
            for channel, value in writes:
                self._serialize(channel, value)  # fail now, not when the pause is written
            self._interrupts[namespace, checkpoint_id, task_id] = writes, task_path
            self.touched = True
            return
        self._interrupts.pop((namespace, checkpoint_id, task_id), None)
        if ERROR in channels:
            # A stored answer would let a retry pass its interrupt unasked. The error's text is for the log alone.
            writes = [
                (channel, type(value).__name__ if isinstance(value, BaseException) else value)
                for channel, value in writes
                if channel not in (RESUME, NO_WRITES)
            ]
        if any(channel != ERROR for channel, _ in writes):  # after a bare error, the gate is simply asked again
            self.mark_checkpoint()
        self._queue_writes(namespace, checkpoint_id, task_id, task_path, writes)
        if task_id != NULL_TASK_ID and not task_path.endswith(START):
            self._count_result()

    def _for_people(self, interrupts: Any) -> Any:
        """Leaves out the waits for child threads. A saver's other callers may write any value."""
        if not isinstance(interrupts, list | tuple):
            return interrupts
        asked = [one for one in interrupts if not (isinstance(one, Interrupt) and self._is_wait(one.id))]
        return [storable(one, self.serde) for one in asked]

    def _count_result(self) -> None:
        self._results += 1
        self.writer.when_durable(functools.partial(self._note_durable, self._results))

    def _note_durable(self, results: int) -> None:
        self._durable_results = results

    def _queue_writes(self, namespace: str, checkpoint_id: str, task_id: str, task_path: str, writes: Writes) -> None:
        encoded = [(channel, *self._serialize(channel, value)) for channel, value in writes]
        self.writer.check()
        changes = self.writer.changes
        rows = changes.task_states if all(channel in WRITES_IDX_MAP for channel, _ in writes) else changes.writes
        self._with_writes.add(checkpoint_id)
        for position, (channel, kind, data) in enumerate(encoded):
            index, stored = WRITES_IDX_MAP.get(channel, position), self._stored_form(f"writes to {channel}", kind, data)
            row = WriteRow(namespace, checkpoint_id, task_id, task_path, index, channel, *stored)
            rows[namespace, checkpoint_id, task_id, index] = row
        self._wrote()

    def _serialize(self, channel: str, value: Any, *, is_current: bool = False) -> tuple[str, bytes]:
        try:
            if is_message_list(value) and (is_current or channel in self._message_lists):
                known = self._message_lists.get(channel) or self._message_lists.setdefault(channel, MessageList())
                return "msgpack", known.pack(value, is_current=is_current)
            return self.serde.dumps_typed(value)
        except Exception as error:
            what = {INTERRUPT: "An interrupt's value", START: "The input"}.get(channel, f"The state key {channel!r}")
            self.failure = UnstorableValue(f"{what} holds a value that cannot be stored.")
            raise self.failure from error

    def _stored_form(self, series: str, kind: str, data: bytes) -> tuple[str, bytes]:
        if len(data) < MIN_BYTES:
            return kind, data
        return REFERENCE_TYPE + kind, self.content.store(self.writer.changes.pieces, series, data)

    def stored_json(self, values: bytes) -> bytes:
        """The thread's values as its row keeps them."""
        return values if len(values) < MIN_BYTES else self.content.store(self.writer.changes.pieces, "values", values)

    def _check(self) -> None:
        if self.failure:
            raise self.failure
        if self._sealed:
            raise RuntimeError("The run has ended.")
        self.writer.check()

    async def _see_own_writes(self) -> None:
        if self.touched:
            await self.writer.commit()

    def _wrote(self) -> None:
        self.touched = True
        self._activity += 1
        self.writer.cancel_timer()
        if self._timer is None:
            self._timer = self.loop.call_later(_LINGER_SECONDS, self._flush_when_quiet, self._activity)

    def _flush_when_quiet(self, activity_before: int) -> None:
        """Flushing right after a write could part it from its stream event, which is still on its way."""
        self._timer = None
        if self.writer.lost:
            return
        if activity_before == self._activity:
            self.writer.flush()
        else:
            self._timer = self.loop.call_later(_LINGER_SECONDS, self._flush_when_quiet, self._activity)


async def _outcome(error: Exception | None) -> None:
    if error:
        raise error
