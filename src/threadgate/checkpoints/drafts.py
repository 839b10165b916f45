"""A saver for state edits, which must know where they leave the thread before anything is stored."""

from collections.abc import Sequence
from typing import Any

import orjson
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from psycopg.rows import DictRow

from threadgate.checkpoints.deltas import BlobKey
from threadgate.checkpoints.reader import Checkpoints
from threadgate.checkpoints.saver import FencedSaver
from threadgate.db.changes import BlobRow, CheckpointRow, WriteRow
from threadgate.db.writer import ThreadWriter


class DraftSaver(FencedSaver):
    """Never flushes its writer, so that one commit can take all its rows. It reads them as if they were stored."""

    def __init__(self, checkpoints: Checkpoints, writer: ThreadWriter, labels: dict[str, Any]) -> None:
        super().__init__(checkpoints, writer, labels, patient=False)
        # The stored values that have been read. A new checkpoint refers to those that it leaves as they are.
        self._stored_blobs: dict[BlobKey, list[bytes]] = {}
        # The types and values behind the references that have been queued.
        self._whole: dict[tuple[str, bytes | None], tuple[str, bytes]] = {}

    async def make_durable(self) -> None:
        self._check()

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        draft = self._draft(config)
        return await (self._load_draft(draft) if draft else super().aget_tuple(config))

    async def aget_delta_channel_history(self, **options: Any) -> Any:
        """Goes back through the drafts to the checkpoint that they build on. The database has the rest."""
        config: RunnableConfig = options["config"]
        history: dict[str, Any] = {channel: {"writes": []} for channel in options["channels"]}
        unseeded: Sequence[str] = list(history)
        while unseeded and (draft := self._draft(config)):
            if draft.parent_checkpoint_id is None:
                return history
            config = {"configurable": config["configurable"] | {"checkpoint_id": draft.parent_checkpoint_id}}
            earlier = self._draft(config)
            parent = await (self._load_draft(earlier) if earlier else self._even_if_pruned(config))
            if parent is None:
                return history
            for channel in unseeded:
                history[channel]["writes"][:0] = [one for one in parent.pending_writes or () if one[1] == channel]
                if channel in parent.checkpoint["channel_values"]:
                    history[channel]["seed"] = parent.checkpoint["channel_values"][channel]
            unseeded = [channel for channel in unseeded if "seed" not in history[channel]]
        for channel, stored in (await super().aget_delta_channel_history(config=config, channels=unseeded)).items():
            history[channel] = stored | {"writes": stored["writes"] + history[channel]["writes"]}
        return history

    def _draft(self, config: RunnableConfig) -> CheckpointRow | None:
        address = self._own(config)
        drafts = {
            row.checkpoint_id: row
            for row in self.writer.changes.checkpoints.values()
            if row.checkpoint_ns == address.get("checkpoint_ns", "")
        }
        return drafts.get(address.get("checkpoint_id") or max(drafts, default=""))

    async def _load_draft(self, draft: CheckpointRow) -> CheckpointTuple:
        row = orjson.loads(orjson.dumps(draft)) | {"thread_id": self.thread_id, "pending_writes": None}
        blobs = {
            key: [blob.channel.encode(), *self._value_of(blob)] for key, blob in self.writer.changes.blobs.items()
        } | self._stored_blobs
        keys = [(draft.checkpoint_ns, name, str(one)) for name, one in row["checkpoint"]["channel_versions"].items()]
        return await self.load_row(row | {"channel_values": [blobs[key] for key in keys if key in blobs]})

    async def load_row(self, row: DictRow) -> CheckpointTuple:
        namespace, versions = row["checkpoint_ns"], row["checkpoint"]["channel_versions"]
        for entry in row["channel_values"] or ():
            self._stored_blobs[namespace, entry[0].decode(), str(versions[entry[0].decode()])] = entry
        # As in commit.sql, a stored write wins over a new one with its key, and a task's state does not.
        changes = self.writer.changes
        writes: dict[tuple[bytes, bytes], list[bytes]] = {}
        for entries in (
            self._entries(changes.writes, row),
            row["pending_writes"] or (),
            self._entries(changes.task_states, row),
        ):
            writes |= {(entry[0], entry[5]): entry for entry in entries}
        return await super().load_row(row | {"pending_writes": list(writes.values())})

    async def _see_own_writes(self) -> None:
        return

    def _wrote(self) -> None:
        self.touched = True

    def _stored_form(self, series: str, kind: str, data: bytes) -> tuple[str, bytes]:
        stored = super()._stored_form(series, kind, data)
        self._whole[stored] = kind, data
        return stored

    def _value_of(self, row: BlobRow | WriteRow) -> tuple[bytes, bytes]:
        kind, data = self._whole[row.type, row.blob]
        return kind.encode(), data

    def _entries(self, rows: Any, checkpoint: DictRow) -> list[list[bytes]]:
        """The queued writes of a checkpoint, as the reader's query gives stored ones."""
        return [
            [row.task_id.encode(), row.channel.encode(), *self._value_of(row), row.task_path.encode(), b"%d" % row.idx]
            for row in rows.values()
            if (row.checkpoint_ns, row.checkpoint_id) == (checkpoint["checkpoint_ns"], checkpoint["checkpoint_id"])
        ]
