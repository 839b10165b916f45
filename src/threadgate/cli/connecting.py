"""The database, for a command that runs beside the server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import psycopg

from threadgate.db.migrate import pending_migrations
from threadgate.db.pool import Database
from threadgate.errors import GatewayError, StartupError
from threadgate.retention.archive import explain


@asynccontextmanager
async def connected(db: Database, *, migrated: bool = True) -> AsyncIterator[Database]:
    await db.open()
    try:
        if migrated and (pending := await pending_migrations(db)):
            raise StartupError(f"The database lacks {pending[0]}. Run `threadgate migrate` first.")
        yield db
    except GatewayError as error:
        raise StartupError(explain(error)) from None
    except psycopg.Error as error:
        raise StartupError(f"The database refused a statement: {error}") from None
    finally:
        await db.close()
