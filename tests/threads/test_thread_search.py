import pytest

from tests.helpers import User, ok, refused, said, unique
from threadgate.threads.models import Thread

# In the order of their creation. Their ids, statuses and last changes each sort them another way.
NAMES = ["paused", "chatted", "failed", "new"]


@pytest.fixture(scope="module")
def owner(gateway):
    user, rest = User(gateway), unique()[-12:]
    paused, chatted, failed, new = (
        user.thread(
            graph, thread_id=f"{digit * 20}{rest}", metadata={"name": name, "deep": {"even": n % 2 == 0, "n": n}}
        )
        for n, (name, graph, digit) in enumerate(zip(NAMES, ("payment", "chat", "odd", "chat"), "3142", strict=True))
    )
    failed.wait({"how": "raise"})
    paused.wait({"tag": unique(), "amount": 7})
    chatted.wait(said("hello"))
    ok(user.patch(new.path, json={"metadata": {"seen": True}}))
    User(gateway).thread(metadata={"name": "someone else's"})
    return user


def search(user, **body):
    return ok(user.post("/threads/search", json=body))


def names(user, **body):
    return [thread["metadata"]["name"] for thread in search(user, **body)]


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ({}, ["new", "chatted", "paused", "failed"]),
        ({"metadata": {"graph_id": "chat"}}, ["chatted"]),
        ({"metadata": {"deep": {"even": True}}}, ["paused", "failed"]),
        ({"metadata": {"deep": {"even": True}}, "status": "error"}, ["failed"]),
        ({"values": {"amount": 7}}, ["paused"]),
        ({"values": {"messages": [{"content": "hello"}]}}, ["chatted"]),
        ({"values": {"amount": 8}}, []),
        ({"status": "idle"}, ["new", "chatted"]),
        ({"status": "interrupted"}, ["paused"]),
        ({"status": "busy"}, []),
        ({"ids": []}, []),
    ],
)
def test_filters(owner, wanted, found):
    assert names(owner, **wanted) == found
    assert ok(owner.post("/threads/count", json=wanted)) == len(found)


def test_ids_in_any_case(owner):
    ids = [thread["thread_id"].upper() for thread in search(owner, limit=2)]
    assert names(owner, ids=ids) == ["new", "chatted"]


@pytest.mark.parametrize(
    ("column", "ascending"),
    [
        ("created_at", NAMES),
        ("thread_id", ["chatted", "new", "paused", "failed"]),
        ("status", ["failed", "chatted", "new", "paused"]),
        ("updated_at", ["failed", "paused", "chatted", "new"]),
        ("state_updated_at", ["new", "failed", "paused", "chatted"]),
    ],
)
def test_sorting(owner, column, ascending):
    assert names(owner, sort_by=column, sort_order="asc") == ascending
    assert names(owner, sort_by=column) == ascending[::-1]


def test_pages(owner):
    first, last = (owner.post("/threads/search", json={"limit": 3, "offset": offset}) for offset in (0, 3))
    assert first.json() + last.json() == search(owner)
    assert (first.headers["x-pagination-next"], last.headers.get("x-pagination-next")) == ("3", None)


def test_select_and_extract(owner):
    whole = search(owner)
    for field in [*Thread.model_fields, "context"]:
        assert search(owner, select=[field]) == [{field: thread.get(field, {})} for thread in whole]
    paths = {"last": "values.messages[-1].content", "n": "metadata.deep.n", "none": "values.messages[9]"}
    (thread,) = search(owner, metadata={"name": "chatted"}, select=["status"], extract=paths)
    assert thread == {"status": "idle", "extracted": {"last": "hello", "n": 1, "none": None}}


@pytest.mark.parametrize("bad", [{"select": ["x"]}, {"sort_by": "x"}, {"extract": {"a": "x"}}, {"limit": 1001}])
def test_a_bad_option_is_named(owner, bad):
    assert next(iter(bad)) in refused(owner.post("/threads/search", json=bad), 422)
