"""Commands that work on the database."""

import asyncio
from pathlib import Path

from threadgate.db.pool import Database
from threadgate.gateway import migrate_all, open_memory
from threadgate.memory.store import Memory
from threadgate.registry.manifest import load_manifest
from threadgate.settings import load_settings


def run_migrations(config: Path) -> list[str]:
    db = Database(load_settings())
    memory = Memory(db, frozenset(), None, None)
    if config.exists():  # store.index decides whether there is a table of vectors
        manifest = load_manifest(config)
        manifest.prepare_process()
        memory = open_memory(db, manifest)

    async def run() -> list[str]:
        await db.open()
        try:
            return await migrate_all(db, memory)
        finally:
            await db.close()

    return asyncio.run(run())
