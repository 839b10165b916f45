"""A RemoteGraph whose interrupt was decided at the gateway."""

import uuid

import pytest
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import Command
from langgraph_sdk import get_sync_client
from langgraph_sdk.errors import ConflictError

from tests.helpers import (
    Thread,
    ok,
)
from tests.protocols.support import around


def test_a_remote_graphs_answer_to_a_used_interrupt_does_not_start_the_request_again(gateway, office, effects, tag):
    clerk, reviewer = office.clerk, office.reviewer
    config = {"configurable": {"thread_id": str(uuid.uuid4())}}
    with get_sync_client(url=gateway.url, api_key=gateway.token(clerk.name, clerk.tenant)) as client:
        parent = around(RemoteGraph("transfer", sync_client=client), dict)
        (pause,) = parent.invoke({"tag": tag}, config)["__interrupt__"]
        decided = ok(reviewer.decide(reviewer.inbox(status="pending")[0]))
        Thread(clerk, decided["thread_id"], "transfer").join(decided["run_id"])
        with pytest.raises(ConflictError, match="answered"):
            parent.invoke(Command(resume={pause.id: True}), config)
    assert (effects.of(tag), reviewer.inbox(status="pending")) == (["pay"], [])
