"""The steps that threadgate.toml registers from one state_version to the next."""

import copy
from collections.abc import Callable, Container
from typing import Any, cast

from langgraph.checkpoint.base import CheckpointMetadata, CheckpointTuple
from langgraph.checkpoint.postgres.base import BasePostgresSaver

from threadgate.errors import SchemaDrift, StartupError
from threadgate.langgraph_adapter.internals import DELTA_COUNTERS
from threadgate.langgraph_adapter.pending_work import is_state_field
from threadgate.logs import log
from threadgate.project.imports import import_target
from threadgate.project.manifest import Manifest
from threadgate.project.policy import FILE_NAME, GraphPolicy

Values = dict[str, Any]


def next_version(current: Any) -> str:
    return BasePostgresSaver.get_next_version(cast(Any, None), current, None)


class Migrations:
    def __init__(self, graph_id: str, rules: GraphPolicy, manifest: Manifest) -> None:
        self.version, self._steps = rules.state_version, dict(sorted(rules.migrations.items()))
        self._graph_id = graph_id
        self.dropped = frozenset(name for step in self._steps.values() for name in step.drop)
        self.renamed = frozenset(name for step in self._steps.values() for name in step.rename)
        self._functions: dict[int, Callable[[Values], Values]] = {}
        for version, step in self._steps.items():
            purpose = f"{FILE_NAME}: migration {version} of {graph_id}"
            if not 1 < version <= self.version:
                raise StartupError(f"{purpose}: name the state_version that it leads to, from 2 to {self.version}.")
            if step.function:
                self._functions[version] = import_target(manifest, step.function, purpose)

    def is_due(self, metadata: dict[str, Any]) -> bool:
        stored = metadata.get("state_version", 1)
        return metadata.get("graph_id") == self._graph_id and isinstance(stored, int) and stored < self.version

    def is_ahead(self, metadata: dict[str, Any]) -> bool:
        stored = metadata.get("state_version", 1)
        return metadata.get("graph_id") == self._graph_id and isinstance(stored, int) and stored > self.version

    def with_current_names(self, given: Any, fields: Container[str], since: int = 1) -> Any:
        """Renames the keys of input, or of an update, that was written for an earlier version. LangGraph drops them."""
        pairs = list(given.items()) if isinstance(given, dict) else given
        names = {name for name, _ in pairs}
        renamed = [(self._current_name(name, fields, names, since), value) for name, value in pairs]
        return dict(renamed) if isinstance(given, dict) else [list(pair) for pair in renamed]

    def _current_name(self, former: str, fields: Container[str], given: Container[str], since: int) -> str:
        name, converted = former, False
        for version, step in self._steps.items():
            if version > since:
                name = step.rename.get(name, name)
                converted |= name != former and version in self._functions
        if former in fields or name not in fields or name in given:
            return former
        if converted:  # a function is written for a whole state, and may change the value's meaning
            raise SchemaDrift(f"The field {former} has become {name}, through a migration's function. Send {name}.")
        return name

    def for_display(self, saved: CheckpointTuple) -> CheckpointTuple:
        """Migrate a checkpoint for reading. If that fails, return it as it is, so that its thread can be read."""
        try:
            return self.applied_to(saved)
        except SchemaDrift:
            return saved

    def applied_to(self, saved: CheckpointTuple) -> CheckpointTuple:
        """Returns the checkpoint with today's fields. Its id stays, and so do the approvals that wait at it."""
        metadata: dict[str, Any] = {**saved.metadata}
        stored = metadata.get("state_version", 1)
        if stored > self.version:
            raise SchemaDrift(f"The thread has state_version {stored}, and the graph only {self.version}.")
        if stored == self.version:
            return saved
        held = saved.checkpoint["channel_values"]
        internal = {name for name in held if not is_state_field(name) or name in metadata.get(DELTA_COUNTERS, ())}
        values, dropped = (
            {name: copy.deepcopy(value) for name, value in held.items() if name not in internal},
            set[str](),
        )
        for version, step in self._steps.items():
            if version > stored:
                values = {step.rename.get(name, name): value for name, value in values.items()}
                values = self._call(version, values)
                values = {name: value for name, value in values.items() if name not in step.drop}
                dropped |= step.drop
        gone = dropped - values.keys() | held.keys() - internal - values.keys()
        versions = {name: one for name, one in saved.checkpoint["channel_versions"].items() if name not in gone}
        versions |= {name: next_version(versions.get(name)) for name in values}
        if DELTA_COUNTERS in metadata:
            metadata[DELTA_COUNTERS] = {name: one for name, one in metadata[DELTA_COUNTERS].items() if name not in gone}
        values |= {name: held[name] for name in internal - gone}
        return saved._replace(
            checkpoint={**saved.checkpoint, "channel_values": values, "channel_versions": versions},
            metadata=cast(CheckpointMetadata, metadata | {"state_version": self.version}),
        )

    def _call(self, version: int, values: Values) -> Values:
        try:
            return {**self._functions[version](values)} if version in self._functions else values
        except Exception as error:
            log.exception("state_migration_failed", state_version=version)
            raise SchemaDrift(f"The migration to state_version {version} failed with {type(error).__name__}.") from None
