"""What a chat stores."""

import click

from benchmarks.client import said, users_of
from benchmarks.rig import COUNT, Rig, benchmark, sql

SMALL = {"lengths": [5]}
# Each is a graph, and the stream mode of its turns, if they are streamed.
_CHATS = {"chat": ("chat", None), "streamed chat": ("chat", "values"), "chat in a subgraph": ("nested_chat", None)}


@benchmark("storage")
@click.option("--turns", "lengths", type=COUNT, multiple=True, default=[20, 200], help="Repeat it for several.")
async def run(rig: Rig, lengths: list[int]) -> None:
    """A chat's bytes in all tables, straight after its last turn."""
    with rig.gateway() as gateway:
        async with users_of(gateway) as people:
            url, user = gateway.database_url, people.one()
            for name, (graph, mode) in _CHATS.items():
                for turns in lengths:
                    at_start, thread_id = _size(url), await user.new_thread()
                    for _ in range(turns):
                        turn = thread_id, graph, said()
                        await (user.stream(*turn, mode) if mode else user.run(*turn))
                    rig.report(name, turns=turns, bytes=_size(url) - at_start)
                    await user.send("DELETE", f"/threads/{thread_id}")


def _size(url: str) -> int:
    """The bytes of the tables' values, with PostgreSQL's own compression undone for bytea, and without indexes."""
    terms = """
        SELECT table_name, string_agg(format('coalesce(sum(%s(%I)), 0)',
            CASE data_type WHEN 'bytea' THEN 'octet_length' ELSE 'pg_column_size' END, column_name), ' + ')
        FROM information_schema.columns WHERE table_schema = current_schema() GROUP BY 1
    """
    return sum(int(sql(url, f"SELECT {total} FROM {table}")[0][0]) for table, total in sql(url, terms))
