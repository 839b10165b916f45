"""Workers on threads of their own."""

from typing import Any

from threadgate.graph.effects import current_task, digest
from threadgate.graph.host import Call, current_host


async def child_thread(graph_id: str, key: str, input: Any) -> Any:
    """Run a graph on this thread's child for `key`, and return the child's values. Raises ChildFailed.

    While the child waits for a person or for room, this node is left as by `interrupt()`, and later entered again.
    """
    host, task = current_host(), current_task()
    name = digest("child", task.task_id, key)
    call_id = digest(name, host.count_call(name, task))
    return await host.run_child(Call(call_id, task.node_attempt, graph_id, key, input))
