"""Renames fields in what a checkpoint holds for nodes that have not run: a turn's input, and Sends' arguments."""

import copy
from collections.abc import Iterator
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import START
from langgraph.types import Send

from threadgate.errors import SchemaDrift
from threadgate.langgraph_adapter.internals import TASKS
from threadgate.langgraph_adapter.pending_work import keys_read_by
from threadgate.project.graphs import Graph
from threadgate.state_migration.differences import Difference
from threadgate.state_migration.migrations import Migrations, next_version


def with_renamed_input(saved: CheckpointTuple, graph: Graph, migrations: Migrations, since: int) -> CheckpointTuple:
    """`since` is the state_version that the checkpoint was written at."""
    held, versions = saved.checkpoint["channel_values"], saved.checkpoint["channel_versions"]
    changed: dict[str, Any] = {}
    if isinstance(given := held.get(START), dict):
        changed[START] = migrations.with_current_names(given, graph.channels, since)
    if sends := held.get(TASKS):
        changed[TASKS] = [_renamed(send, graph, migrations, since) for send in sends]
    return saved._replace(
        checkpoint={
            **saved.checkpoint,
            "channel_values": held | changed,
            "channel_versions": versions | {name: next_version(versions.get(name)) for name in changed},
        }
    )


def outdated_sends(saved: CheckpointTuple, graph: Graph, migrations: Migrations, since: int) -> Iterator[Difference]:
    """Finds the Sends that need a rename in the results of a step under way, which are not stored again."""
    for _, channel, send in saved.pending_writes or ():
        if channel == TASKS and _renamed(send, graph, migrations, since) is not send:
            yield Difference(f"a step that is under way has sent the node {send.node} a field that is now renamed")


def renamed_target(target: Any, graph: Graph, migrations: Migrations) -> Any:
    """An entry of a client's `command.goto`, which is a node's name or a Send as JSON."""
    if not (isinstance(target, dict) and isinstance(target["input"], dict)):
        return target
    return target | {"input": migrations.with_current_names(target["input"], keys_read_by(graph, target["node"]))}


def _renamed(send: Any, graph: Graph, migrations: Migrations, since: int) -> Any:
    if not (isinstance(send, Send) and isinstance(send.arg, dict)):
        return send
    try:
        argument = migrations.with_current_names(send.arg, keys_read_by(graph, send.node), since)
    except SchemaDrift:
        raise SchemaDrift(
            f"A Send to the node {send.node} is pending, with a field that a migration renames and may convert."
            " Roll the deploy back, and let the thread finish."
        ) from None
    if argument.keys() == send.arg.keys():
        return send
    send = copy.copy(send)
    send.arg = argument
    return send
