"""What a chat stores."""

from collections import Counter

import click

from benchmarks.client import said, users_of
from benchmarks.history import compact_and_compare
from benchmarks.rig import COUNT, Rig, benchmark, sql

SMALL = {"lengths": [5]}
# Each is a graph, and the stream mode of its turns, if they are streamed.
_CHATS = {"chat": ("chat", None), "streamed chat": ("chat", "values"), "chat in a subgraph": ("nested_chat", None)}


@benchmark("storage")
@click.option("--turns", "lengths", type=COUNT, multiple=True, default=[20, 200], help="Repeat it for several.")
async def run(rig: Rig, lengths: list[int]) -> None:
    """A chat's bytes, and the time for a page of its history, before and after compaction."""
    with rig.gateway(compaction_share=0) as gateway:
        async with users_of(gateway) as people:
            url, user = gateway.database_url, people.one()
            for name, (graph, mode) in _CHATS.items():
                for turns in lengths:
                    at_start, thread_id = _sizes(url), await user.new_thread()
                    for _ in range(turns):
                        turn = thread_id, graph, said()
                        await (user.stream(*turn, mode) if mode else user.run(*turn))
                    whole = _sizes(url) - at_start
                    cpu_seconds, pages = await compact_and_compare(user, url, thread_id)
                    compacted = _sizes(url) - at_start
                    sizes = {f"{part}_bytes": compacted[part] for part in ("checkpoint", "event", "other")}
                    before = whole["checkpoint"]
                    rig.report(name, turns=turns, checkpoint_bytes_before=before, **sizes, cpu_seconds=cpu_seconds)
                    for depth, figures in pages.items():
                        rig.report(f"{name}, {depth} page", turns=turns, **figures)
                    await user.send("DELETE", f"/threads/{thread_id}")


def _sizes(url: str) -> Counter[str]:
    """The bytes of the tables' values, with PostgreSQL's own compression undone for bytea, and without indexes."""
    terms = """
        SELECT table_name, string_agg(format('coalesce(sum(%s(%I)), 0)',
            CASE data_type WHEN 'bytea' THEN 'octet_length' ELSE 'pg_column_size' END, column_name), ' + ')
        FROM information_schema.columns WHERE table_schema = current_schema() GROUP BY 1
    """
    sizes = Counter[str]()
    for table, total in sql(url, terms):
        part = "checkpoint" if table.startswith("checkpoint") else "event" if table == "run_events" else "other"
        sizes[part] += int(sql(url, f"SELECT {total} FROM {table}")[0][0])
    return sizes
