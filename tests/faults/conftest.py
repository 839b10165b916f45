import tempfile
from pathlib import Path

import pytest

from tests.helpers import free_port
from threadgate.db.local import LocalPostgres


@pytest.fixture
def own_postgres():
    """A server on a loopback port that the test may stop."""
    with tempfile.TemporaryDirectory() as home, LocalPostgres(Path(home), port=free_port(), durable=False) as postgres:
        yield postgres


@pytest.fixture
def jobs(project):
    """Only graphs that need no LangChain, so that their processes start sooner."""
    return project(
        *("steps", "nested_steps", "fan_out", "firehose", "payment", "repeatable", "gated", "nested_gated"),
        *("charge", "boss"),
        files={"threadgate.toml": "[graphs.repeatable]\nrepeat_approved_work = true\n"},
    )
