"""Random writes and searches, compared with a dict that holds what was last stored."""

import math
import operator
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helpers import User, at_once, ok, refused, sql
from tests.memory.test_memory import EMBED, keys, put
from threadgate.db.local import LocalPostgres

ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
BOUNDS = [2, 9, 10, 100, -1, 9.5, 10.0, 1e30, "10", "9", "", "a", "B", "é", "2030-01-02", "2030-01-10"]
SCALARS = [*BOUNDS, 0, 1, True, False, None]
NAMES = ["a", "0", "a.b", "%s'"]
WORDS = ("cat", "dog", "fish")


def any_value(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.25:
        return {name: any_value(rng, depth - 1) for name in rng.sample(NAMES, rng.randint(0, 3))}
    return [any_value(rng, depth - 1) for _ in range(rng.randint(0, 2))] if kind < 0.4 else rng.choice(SCALARS)


def filter_like(rng, value):
    """Follows a stored value part of the way, so that many filters match something."""
    if rng.random() < 0.4:
        names = rng.sample(["$eq", "$ne", *ORDERINGS], rng.choice([1, 1, 2]))
        return {name: rng.choice(BOUNDS if name in ORDERINGS else [value, *SCALARS]) for name in names}
    if isinstance(value, dict):
        return {name: filter_like(rng, value.get(name)) for name in rng.sample(NAMES, rng.randint(0, 2))}
    return [filter_like(rng, item) for item in value] if isinstance(value, list) else value


def same(one, other):
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other, strict=True))
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def is_number(value):
    return type(value) in (int, float) or (isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d+)?", value))


def holds(value, name, operand):
    if name not in ORDERINGS:
        return same(value, operand) == (name == "$eq")
    if is_number(value) and is_number(operand):
        return ORDERINGS[name](float(value), float(operand))
    return type(value) is type(operand) is str and ORDERINGS[name](value, operand)


def matches(value, wanted):
    if isinstance(wanted, dict) and any(key.startswith("$") for key in wanted):
        return all(holds(value, *pair) for pair in wanted.items())
    if isinstance(wanted, dict):
        return isinstance(value, dict) and all(matches(value.get(key), part) for key, part in wanted.items())
    if isinstance(wanted, list):
        return isinstance(value, list) and len(value) == len(wanted) and all(map(matches, value, wanted, strict=True))
    return same(value, wanted)


def test_numbers_are_compared_as_numbers(alice):
    for score in (2, 9, 10, 100):
        put(alice, ["scores"], str(score), score=score)
    assert keys(alice, filter={"score": {"$gte": 10}}) == ["100", "10"]
    for wanted in ({"$gt": None}, {"$lt": True}, {"$gt": [1]}, {"$in": [1]}, {"$gt": 1, "other": 2}):
        refused(alice.post("/store/items/search", json={"filter": {"score": wanted}}), 422)


@pytest.mark.parametrize("seed", [1, 2])
def test_filters_agree_with_the_model(alice, seed):
    rng, stored, hits = random.Random(seed), {}, 0
    for _ in range(40):
        key, value = str(rng.randrange(30)), {name: any_value(rng) for name in rng.sample(NAMES, 3)}
        put(alice, ["things"], key, **value)
        stored.pop(key, None)
        stored[key] = value
    for _ in range(200):
        like = rng.choice(list(stored.values()))
        wanted = {name: filter_like(rng, like.get(name)) for name in rng.sample(NAMES, rng.choice([1, 1, 2]))}
        wanted = {name: part if part != {} else {"$eq": {}} for name, part in wanted.items()}  # a bare {} is refused
        expected = [key for key, value in reversed(stored.items()) if matches(value, wanted)]
        assert keys(alice, filter=wanted, limit=100) == expected, wanted
        hits += bool(expected)
    assert hits > 100


def cosine(*texts):
    one, other = ([text.count(word) + 0.01 for word in WORDS] for text in texts)
    return sum(map(operator.mul, one, other, strict=True)) / math.hypot(*one) / math.hypot(*other)


@pytest.fixture
def indexed(launch, project):
    index = {"dims": 3, "embed": "./embed.py:embed", "fields": ["title", "parts[*]"]}
    config = project("chat", files={"embed.py": EMBED}, store={"index": index})
    with tempfile.TemporaryDirectory() as home, LocalPostgres(Path(home), vectors=True, durable=False) as postgres:
        gateway = launch(config=config, url=postgres.url())
        yield gateway
        gateway.kill()


def test_the_index_follows_what_was_last_stored(indexed):
    rng, alice, stored = random.Random(1), User(indexed), {}

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 6)))

    for _ in range(80):
        item = {"namespace": ["pets"], "key": str(rng.randrange(15))}
        value = {"title": text(), "note": text(), "parts": [text() for _ in range(rng.choice([0, 1, 2, 12]))]}
        value = {name: value[name] for name in rng.sample(sorted(value), rng.randint(1, 3))} | {"n": rng.randrange(20)}
        index = rng.choice([None, None, None, False, ["note"], ["note", "note"], "delete"])
        if index == "delete":
            ok(alice.http.request("DELETE", "/store/items", json=item), 204)
        else:
            ok(alice.put("/store/items", json=item | {"value": value, "index": index}), 204)
        texts = [value.get("title"), *value.get("parts", [])] if index is None else [value.get("note")]
        stored[item["key"]] = value["n"], [one for one in texts if one and index not in (False, "delete")]

        query, least, limit, offset = text(), rng.randrange(12), rng.randint(1, 4), rng.randrange(6)
        best = {key: max(cosine(query, one) for one in own) for key, (n, own) in stored.items() if own and n >= least}
        body = {"query": query, "filter": {"n": {"$gte": least}}, "limit": limit, "offset": offset}
        found = ok(alice.post("/store/items/search", json=body))["items"]
        scores = [one["score"] for one in found]
        assert scores == pytest.approx(sorted(best.values(), reverse=True)[offset : offset + limit], abs=1e-5)
        assert scores == pytest.approx([best[one["key"]] for one in found], abs=1e-5)

    def count_vectors():
        return sql(indexed.database_url, "SELECT count(*) FROM store_vectors")[0]["count"]

    others = sum(len(own) for _, own in stored.values())
    assert count_vectors() == others
    for _ in range(10):  # simultaneous writes of one item
        at_once(lambda n=n: put(alice, ["pets"], "raced", parts=["cat"] * n) for n in range(8))
        last = ok(alice.get("/store/items?namespace=pets&key=raced"))["value"]
        assert count_vectors() == others + len(last["parts"])

    # Release 0.1 left the vectors of a value that was replaced.
    sql(indexed.database_url, "UPDATE store SET updated_at = now()")
    assert keys(alice, query="cat") == []


LONG_EMBED = """
def embed(texts):
    return [[float(number) for number in text.split()] * 512 for text in texts]
"""


@pytest.mark.parametrize(
    ("distance", "kind", "scores"),
    [
        ("cosine", "vector", {"same": 1, "near": 0.6, "zero": 0}),
        ("l2", "vector", {"same": 0, "zero": -math.sqrt(512), "near": -math.sqrt(20 * 512)}),
        ("inner_product", "halfvec", {"near": 3 * 512, "same": 512, "zero": 0}),
    ],
)
def test_the_private_database_searches_vectors_as_long_as_a_real_models(launch, project, distance, kind, scores):
    """Only long vectors reach the instructions that some processors lack."""
    index = {"dims": 1536, "embed": "./embed.py:embed", "fields": ["at"], "distance_type": distance}
    index["ann_index_config"] = {"vector_type": kind}
    config = project("chat", files={"embed.py": LONG_EMBED}, store={"index": index})
    with tempfile.TemporaryDirectory() as home, LocalPostgres(Path(home), vectors=True, durable=False) as postgres:
        sql(postgres.url(), "CREATE DATABASE later")
        gateway = launch(config=config, url=postgres.url("later"))
        alice = User(gateway)
        for key, at in {"same": "1 0 0", "near": "3 4 0", "zero": "0 0 0"}.items():
            put(alice, ["points"], key, at=at)
        found = ok(alice.post("/store/items/search", json={"query": "1 0 0"}))["items"]
        assert [item["key"] for item in found] == list(scores)
        assert [item["score"] for item in found] == pytest.approx(list(scores.values()), abs=1e-3)
        gateway.kill()


@pytest.mark.slow
def test_the_testing_fixtures_start_a_project_with_an_index(project, tmp_path):
    test = """
def test_search(gateway):
    store = gateway.sdk().store
    store.put_item(["pets"], "rex", {"text": "dog"})
    assert store.search_items(["pets"], query="dog")["items"][0]["score"] > 0.9
"""
    files = {"embed.py": EMBED, "test_it.py": test, "conftest.py": 'pytest_plugins = ["threadgate.testing"]'}
    project("steps", files=files, store={"index": {"dims": 3, "embed": "./embed.py:embed"}})
    result = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
