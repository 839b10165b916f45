"""Schemathesis on the OpenAPI document. For a long run: FUZZ_EXAMPLES=300 FUZZ_SEED=2 pytest <this file>."""

import os

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.helpers import ADMIN, APPROVE, CLERK, DELETE, User, ok, said, unique

EXAMPLES, SEED = int(os.environ.get("FUZZ_EXAMPLES", 12)), int(os.environ.get("FUZZ_SEED", 1))
CHECKS = [schemathesis.checks.not_a_server_error, status_code_conformance, content_type_conformance]
# Their answers stay open, so only the status and headers are checked.
ENDLESS = {"GET /threads/{thread_id}/stream", "POST /threads/{thread_id}/stream/events"}


def real_values(gateway):
    """A new user who may do everything, and things of theirs, so that requests get past the first 404."""
    user = User(gateway, tenant=unique(), permissions=[*CLERK, APPROVE, DELETE, ADMIN])
    thread = user.thread("parallel")
    run_id = thread.start({"tag": unique()})
    thread.join(run_id)
    cron = {"assistant_id": "chat", "schedule": "0 3 29 2 *", "input": said("hi")}
    return user, {
        "thread_id": thread.id,
        "run_id": run_id,
        "checkpoint_id": thread.state()["checkpoint_id"],
        "approval_id": thread.pending()[0]["approval_id"],
        "assistant_id": ok(user.post("/assistants", json={"graph_id": "nested_chat"}))["assistant_id"],
        "cron_id": ok(user.post("/runs/crons", json=cron))["cron_id"],
        "graph_id": "chat",
        "schedule": cron["schedule"],
    }


def make_real(fields, real):
    if isinstance(fields, list):
        return [make_real(one, real) for one in fields]
    if not isinstance(fields, dict):
        return fields
    # A delayed run would keep its request waiting.
    return {name: real.get(name, value) for name, value in fields.items() if name != "after_seconds"}


def fuzz(gateway, operation):
    """The statuses that it got."""
    user, real = real_values(gateway)
    statuses = set()
    cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode])

    @seed(SEED)
    @settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases, st.integers(0, 7))
    def send(case, dice):
        if dice < 7:
            case.path_parameters = make_real(case.path_parameters, real)
        case.body = make_real(case.body, real if dice < 6 else {})
        if dice < 4 and isinstance(case.body, dict) and "/runs" in operation.path:
            case.body = case.body | {"input": said("hi")}  # a made-up one hardly ever fits a graph
        headers = {"Authorization": user.http.headers["Authorization"]}
        if operation.label in ENDLESS:
            request = case.as_transport_kwargs(headers=headers)
            with session.request(**request, stream=True, timeout=30) as response:
                assert response.status_code < 500, request
        else:
            response = case.call(headers=headers, session=session, timeout=30)
            # An event stream's schema is that of its whole text, and schemathesis would apply it to each event.
            is_stream = "text/event-stream" in str(response.headers.get("content-type"))
            case.validate_response(response, checks=CHECKS if is_stream else [*CHECKS, response_schema_conformance])
        statuses.add(response.status_code)

    with requests.Session() as session:
        session.trust_env = False
        send()
    return statuses


@pytest.mark.timeout(15 * EXAMPLES)
def test_no_request_is_a_server_error_and_every_answer_fits_its_schema(gateway, subtests):
    assert "THREADGATE_WEBHOOK_ALLOWLIST" not in gateway.environment  # so no made-up URL is ever called
    schema = schemathesis.openapi.from_url(f"{gateway.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    succeeded = set()
    for operation in operations:
        with subtests.test(operation.label):
            if min(fuzz(gateway, operation)) < 300:
                succeeded.add(operation.label)
    assert len(succeeded) > 0.8 * len(operations), {one.label for one in operations} - succeeded
