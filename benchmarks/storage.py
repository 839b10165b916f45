"""What a chat stores, and how fast its history reads, before and after compaction. Prints JSON.

Run it as `python benchmarks/storage.py [TURNS ...]`. It starts its own PostgreSQL and gateway.
"""

import asyncio
import json
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import httpx
import psycopg
from psycopg import sql

from threadgate.checkpoints.compaction import compact_thread
from threadgate.db.local import LocalPostgres
from threadgate.db.pool import Database
from threadgate.settings import Settings
from threadgate.testing.process import GatewayProcess

GRAPHS = Path(__file__).with_name("storage_graphs.py").resolve()
CHECKPOINT_TABLES = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")
# Each is a graph, and the stream mode of its turns, if they are streamed.
WORKLOADS = {"chat": ("chat", None), "chat_streamed": ("chat", "values"), "nested_chat": ("nested_chat", None)}
READS = 15


def table_sizes(url: str) -> dict[str, int]:
    """The bytes of each table's values, with PostgreSQL's own compression undone for bytea, and without indexes."""
    with psycopg.connect(url) as conn:
        columns = conn.execute(
            "SELECT table_name, array_agg(ARRAY[column_name, data_type]::text[]) FROM information_schema.columns"
            " WHERE table_schema = current_schema() GROUP BY 1"
        ).fetchall()
        sizes = {}
        for table, typed in columns:
            terms = [
                sql.SQL("coalesce(sum({}({})), 0)").format(
                    sql.SQL("octet_length" if kind == "bytea" else "pg_column_size"), sql.Identifier(name)
                )
                for name, kind in typed
            ]
            query = sql.SQL("SELECT {} FROM {}").format(sql.SQL(" + ").join(terms), sql.Identifier(table))
            sizes[table] = int(conn.execute(query).fetchall()[0][0])
        return sizes


def converse(client: httpx.Client, graph: str, stream_mode: str | None, turns: int) -> str:
    thread_id: str = client.post("/threads", json={}).raise_for_status().json()["thread_id"]
    for _ in range(turns):
        body = {"assistant_id": graph, "input": {"messages": [{"type": "human", "content": f"Why {uuid.uuid4()}?"}]}}
        route, options = ("stream", {"stream_mode": [stream_mode]}) if stream_mode else ("wait", {})
        client.post(f"/threads/{thread_id}/runs/{route}", json=body | options).raise_for_status()
    return thread_id


def read_pages(client: httpx.Client, thread_id: str, starts: dict[str, str]) -> dict[str, tuple[float, bytes]]:
    """The best time for a page of 10 checkpoints, and the page."""

    def read(before: str) -> tuple[float, bytes]:
        began = time.perf_counter()
        response = client.post(f"/threads/{thread_id}/history", json={"limit": 10, "before": before})
        return time.perf_counter() - began, response.raise_for_status().content

    return {name: min(read(before) for _ in range(READS)) for name, before in starts.items()}


def page_starts(url: str, thread_id: str) -> dict[str, str]:
    with psycopg.connect(url) as conn:
        query = "SELECT checkpoint_id FROM checkpoints WHERE thread_id = %s AND checkpoint_ns = '' ORDER BY 1"
        ids = [row[0] for row in conn.execute(query, [thread_id])]
    return {"newest": ids[-1], "middle": ids[len(ids) // 2], "oldest": ids[min(10, len(ids) - 1)]}


async def compact(url: str, thread_id: str) -> float:
    db = Database(Settings(database_url=url, _env_file=None))
    await db.open()
    try:
        began = time.process_time()
        await compact_thread(db, thread_id)
        return time.process_time() - began
    finally:
        await db.close()


def measure(gateway: GatewayProcess, graph: str, stream_mode: str | None, turns: int) -> dict[str, Any]:
    url, client = gateway.database_url, gateway.client()
    at_start = table_sizes(url)

    def growth() -> dict[str, int]:
        return {table: size - at_start[table] for table, size in table_sizes(url).items() if size > at_start[table]}

    thread_id = converse(client, graph, stream_mode, turns)
    starts = page_starts(url, thread_id)
    whole, pages_before = growth(), read_pages(client, thread_id, starts)
    seconds = asyncio.run(compact(url, thread_id))
    compacted, pages_after = growth(), read_pages(client, thread_id, starts)
    if any(pages_before[name][1] != pages_after[name][1] for name in starts):
        raise SystemExit("Compaction changed the history.")
    client.delete(f"/threads/{thread_id}").raise_for_status()
    return {
        "checkpoint_bytes_before": sum(whole[table] for table in CHECKPOINT_TABLES),
        "checkpoint_bytes_after": sum(compacted[table] for table in CHECKPOINT_TABLES),
        "bytes_by_table_after": compacted,
        "compaction_cpu_seconds": round(seconds, 3),
        "history_page_ms_before": {name: round(1000 * pages_before[name][0], 1) for name in starts},
        "history_page_time_ratio": {name: round(pages_after[name][0] / pages_before[name][0], 2) for name in starts},
    }


def main(lengths: list[int]) -> None:
    with (
        tempfile.TemporaryDirectory(prefix="threadgate-") as home,
        LocalPostgres(Path(home), durable=False) as postgres,
    ):
        config = Path(home) / "langgraph.json"
        graphs = {graph: f"{GRAPHS}:{graph}" for graph, _ in WORKLOADS.values()}
        config.write_text(json.dumps({"dependencies": [str(GRAPHS.parent)], "graphs": graphs}))
        with GatewayProcess(config, postgres.url(), {"THREADGATE_COMPACTION_SHARE": "0"}) as gateway:
            figures = {
                name: {turns: measure(gateway, *workload, turns) for turns in lengths}
                for name, workload in WORKLOADS.items()
            }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main([int(turns) for turns in sys.argv[1:]] or [20, 200])
