import pytest

from tests.helpers import ok, said


@pytest.fixture
def large(alice):
    thread = alice.thread("attic")
    thread.wait({"steps": "200 say"})
    return thread


@pytest.mark.parametrize("route", ["", "/state", "/history", "/export"])
def test_a_large_response_is_compressed_and_the_same(alice, large, route):
    plain, packed = (alice.get(large.path + route, headers={"Accept-Encoding": one}) for one in ("identity", "gzip"))
    assert [one.headers.get("content-encoding") for one in (plain, packed)] == [None, "gzip"]
    assert packed.content == plain.content
    assert packed.num_bytes_downloaded < 0.7 * plain.num_bytes_downloaded


def test_the_client_chooses(alice, large):
    offers = {"br, GZIP;q=0.5": "gzip", "*": "gzip", "gzip; q=0.0, *": None, "br": None, "": None, ";;,q=": None}
    for offer, encoding in offers.items():
        assert alice.get(large.path, headers={"Accept-Encoding": offer}).headers.get("content-encoding") == encoding


def test_small_responses_and_streams_are_not_compressed(alice, large):
    small = alice.thread()
    ok(small.send(said("hello")))
    responses = [
        alice.get(small.path),
        *(large.send({"steps": ""}, route=f"/runs/{one}") for one in ("stream", "wait")),
    ]
    assert [one.headers.get("content-encoding") for one in responses] == [None] * 3
