"""Whoever follows a run sees its metadata, and none of its sender's config."""

import pytest

from tests.helpers import said

CONFIG = {
    "metadata": {"note": "private-note", "more": {"deep": ["private-list"]}},
    "tags": ["private-tag"],
    "run_name": "private-name",
}


@pytest.mark.parametrize("graph", ["tokens", "nested_chat", "agent"])
@pytest.mark.parametrize("mode", ["messages", "messages-tuple", "tasks", "debug", "events"])
def test_metadata_tags_and_run_name_are_in_no_event(alice, bob, tag, graph, mode):
    thread = alice.thread(graph)
    thread.share(bob, "read")
    body = {"config": CONFIG, "context": {"iban": "private-context"}, "metadata": {"label": "public-label"}}
    run_id = thread.start(
        said(f"send {tag}"), stream_mode=[mode, "checkpoints", "tools"], stream_subgraphs=True, **body
    )
    thread.join(run_id)
    seen = str([event.data for event in thread.by(bob).replay(run_id)])
    assert ("public-label" in seen, "private-" in seen) == (True, False)
