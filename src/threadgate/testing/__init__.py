"""pytest fixtures for a real gateway on a throwaway PostgreSQL.

In conftest.py: pytest_plugins = ["threadgate.testing"]. PYTEST_DONT_REWRITE
"""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from threadgate.db.local import LocalPostgres
from threadgate.errors import StartupError
from threadgate.project.manifest import load_manifest
from threadgate.testing.process import GatewayProcess
from threadgate.testing.reports import pytest_runtest_call

__all__ = ["GatewayProcess", "pytest_runtest_call"]


@pytest.fixture(scope="session")
def threadgate_postgres(threadgate_config: Path) -> Iterator[str]:
    """The URL of a PostgreSQL server: THREADGATE_TEST_DATABASE_URL if it is set, or else a private one."""
    if url := os.environ.get("THREADGATE_TEST_DATABASE_URL"):
        yield url
        return
    vectors = False
    with suppress(StartupError):  # the gateway reports what is wrong with the file
        vectors = bool(load_manifest(threadgate_config).store.index)  # an installed PostgreSQL may lack pgvector
    # Not pytest's folder: as root, PostgreSQL runs as a user who cannot enter that.
    with (
        tempfile.TemporaryDirectory(prefix="threadgate-") as home,
        LocalPostgres(Path(home), vectors=vectors, durable=False) as postgres,
    ):
        yield postgres.url()


@pytest.fixture(scope="session")
def new_database(threadgate_postgres: str) -> Iterator[Callable[[], str]]:
    """Call it for the URL of an empty database."""
    names: list[str] = []

    def create() -> str:
        names.append(f"threadgate_test_{uuid.uuid4().hex}")
        with psycopg.connect(threadgate_postgres, autocommit=True) as conn:
            conn.execute(f"CREATE DATABASE {names[-1]}".encode())
        return make_conninfo(threadgate_postgres, dbname=names[-1])

    yield create
    with psycopg.connect(threadgate_postgres, autocommit=True) as conn:
        for name in names:
            conn.execute(f"DROP DATABASE {name} WITH (FORCE)".encode())


@pytest.fixture(scope="session")
def threadgate_config(pytestconfig: pytest.Config) -> Path:
    """Override this fixture if your langgraph.json is elsewhere."""
    return pytestconfig.rootpath / "langgraph.json"


@pytest.fixture(scope="session")
def threadgate_environment() -> dict[str, str]:
    """Override this fixture to give the gateway's process more variables."""
    return {}


@pytest.fixture(scope="session")
def gateway(
    threadgate_config: Path, threadgate_environment: dict[str, str], new_database: Callable[[], str]
) -> Iterator[GatewayProcess]:
    """`threadgate serve` on your graphs. `gateway.client("alice")` is an httpx client with her token."""
    with GatewayProcess(threadgate_config, new_database(), threadgate_environment) as process:
        yield process
