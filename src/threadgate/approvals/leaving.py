"""The one exit from a pause, for a rejection and for an abandoned turn. New input takes the same channels away."""

import copy
from collections.abc import Sequence
from typing import Any, cast

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.constants import END

from threadgate.approvals.position import Position
from threadgate.errors import GatewayError
from threadgate.langgraph_adapter.door import REJECTED
from threadgate.langgraph_adapter.pending_work import ClearedAfterUpdate
from threadgate.project.graphs import Graph
from threadgate.threads.state import config_at
from threadgate.threads.tool_calls import closing_results, messages_of

_DROPPED = "This tool call was not approved, and was not made."


async def leave(graph: Graph, position: Position, rejected: Sequence[str] = (), finished: Sequence[Any] = ()) -> None:
    """Store one checkpoint with what had finished, with nothing left to run, and with no tool call left open.

    `rejected` names the nodes whose rejection is the reason. `finished` may hold results of the open calls.
    """
    results = closing_results(
        messages_of(position.snapshot.values), [*finished, *position.finished_messages()], _DROPPED
    )
    writes = [("messages", results)] if results else []
    saver, clearing = cast(BaseCheckpointSaver[Any], graph.checkpointer), copy.copy(graph)
    config = config_at(position.saved.config["configurable"]["thread_id"])
    labels = {REJECTED: list(rejected)} if rejected else {}
    for keep_results in (True, False):  # a reducer that refuses a finished task's result must not trap the thread
        clearing.checkpointer = ClearedAfterUpdate(saver, writes, labels, keep_results=keep_results)
        try:
            await clearing.aupdate_state(config, None, as_node=END)
            return
        except GatewayError:
            raise
        except Exception:
            if not keep_results:
                raise
