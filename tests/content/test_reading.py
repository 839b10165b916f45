"""Reading a large value leaves nothing of it in memory."""

import gc
import tracemalloc

import psycopg

from tests.helpers import sql
from tests.project.hoards import noise
from threadgate.content.reading import read_values

SIZE = 1_000_000


async def test_the_pieces_of_a_read_do_not_wait_for_the_cycle_collector(gateway, alice):
    """A page of history reads the whole state again, and the collector may not come by for a dozen pages."""
    thread = alice.thread("revisions")
    thread.wait({"text": noise(0, SIZE), "steps": 1, "edits": False})
    query = "SELECT blob FROM checkpoint_blobs WHERE thread_id = %s AND channel = 'text'"
    (reference,) = [row["blob"] for row in sql(gateway.database_url, query, thread.id)]
    async with await psycopg.AsyncConnection.connect(gateway.database_url) as conn:
        gc.disable()
        tracemalloc.start()
        try:
            sizes = [len((await read_values(conn, thread.id, [reference]))[reference]) for _ in range(5)]
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
    assert min(sizes) >= SIZE
    assert held < SIZE
