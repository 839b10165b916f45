"""A look at a thread's children, and at whether it waits for one."""

from tests.helpers import Thread, ok, sql


def children_of(thread):
    found = ok(thread.user.post("/threads/search", json={"metadata": {"parent_thread_id": thread.id}}))
    return {
        one["metadata"]["child_key"]: Thread(thread.user, one["thread_id"], one["metadata"].get("graph_id"))
        for one in found
    }


def is_parked(thread):
    query = "SELECT 1 FROM runs WHERE thread_id = %s AND waiting_for IS NOT NULL"
    return sql(thread.user.gateway.database_url, query, thread.id)
