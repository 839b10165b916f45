"""Keeps other graphs from writing the private keys of a graph whose approvals other people decide.

Graphs on one thread share the keys that have the same name. A key that a graph's input does not take may be what lets
work past its gate, and only someone who may steer that graph may set it.
"""

from collections.abc import Collection

from langgraph.checkpoint.base import CheckpointTuple

from threadgate.db.pool import Database
from threadgate.errors import NotAllowed
from threadgate.langgraph_adapter.pending_work import keys_held, private_keys
from threadgate.project.graphs import Graph, Graphs


def written_by_another_graph(graph_id: str, keys: Collection[str]) -> NotAllowed:
    return NotAllowed(
        f"Another graph has written the state key {min(keys)} on this thread. The graph {graph_id} does not take that"
        " key as input, and other people decide its approvals, so run it on a thread of its own."
    )


async def require_own_state(db: Database, graphs: Graphs, graph_id: str, graph: Graph, saved: CheckpointTuple) -> None:
    """`saved` is another graph's checkpoint. Every way from one passes here, so the graph's own can be trusted."""
    private, versions = private_keys(graph), saved.checkpoint["channel_versions"]
    foreign = private.intersection(channel for _, channel, _ in saved.pending_writes or ())
    # Pruning may have taken the checkpoint that would vouch for a key which no other graph can have written.
    others = [graphs.fixed(one) for one in graphs.ids if one != graph_id]
    was_removed = saved.metadata.get("graph_id") not in graphs.ids
    for key in private & keys_held(saved.checkpoint, graph.channels):
        if was_removed or any(other is None or key in other.channels for other in others):
            own = await db.fetch_one(
                """
                SELECT true FROM checkpoints
                WHERE thread_id = %(thread_id)s AND checkpoint_ns = '' AND metadata ->> 'graph_id' = %(graph_id)s
                  AND checkpoint -> 'channel_versions' ->> %(key)s = %(version)s LIMIT 1
                """,
                {
                    "thread_id": saved.config["configurable"]["thread_id"],
                    "graph_id": graph_id,
                    "key": key,
                    "version": str(versions[key]),
                },
            )
            foreign |= set() if own else {key}
    if foreign:
        raise written_by_another_graph(graph_id, foreign)
