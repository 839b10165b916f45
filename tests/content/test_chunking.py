import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from threadgate.content.chunking import cut
from threadgate.content.writing import Content, digest_in, size_of
from threadgate.encoding import dumps

RANDOM = random.Random(0)
SAMPLES = {
    "bytes": RANDOM.randbytes(300_000),
    "hex": RANDOM.randbytes(150_000).hex().encode(),
    "numbers": dumps(list(range(50_000))),
    "records": dumps([{"id": n, "done": True} for n in range(15_000)]),
    "Chinese": "".join(chr(RANDOM.randrange(0x4E00, 0x5E00)) for _ in range(100_000)).encode(),
    "one byte": b"x" * 300_000,
    "a refrain": RANDOM.randbytes(3000) * 100,
}
edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9000), st.binary(max_size=40)), max_size=4)


def joined(pieces, digest):
    piece = pieces[digest]
    parts = filter(None, (piece.parts or "").strip("{}").split(","))
    return piece.data + b"".join(joined(pieces, part) for part in parts)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.sampled_from(list(SAMPLES)), st.integers(0, 300_000), st.lists(edits, min_size=1, max_size=4))
def test_every_version_comes_back_and_is_cut_as_it_would_be_alone(sample, size, versions):
    content, new, data = Content(), [], SAMPLES[sample][:size]
    for changes in [[], *versions]:
        for place, removed, added in changes:
            at = int(place * len(data))
            data = data[:at] + added + data[at + removed :]
        reference = content.store(new, "series", data)
        assert joined({piece.digest: piece for piece in new}, digest_in(reference)) == data
        assert (size_of(reference), content.recent["series"][0]) == (len(data), cut(data))
    assert len({piece.digest for piece in new}) == len(new)


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("place", [0, 0.5, 1])
def test_a_small_change_adds_little_even_for_a_writer_that_knows_nothing(sample, place):
    data, before, after = SAMPLES[sample], [], []
    at = int(place * len(data))
    Content().store(before, "series", data)
    Content().store(after, "series", data[:at] + b"something new" + data[at:])
    stored = {piece.digest for piece in before}
    assert sum(len(piece.data) for piece in after if piece.digest not in stored) < 25_000
