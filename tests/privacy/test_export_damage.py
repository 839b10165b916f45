import json

from tests.helpers import ok, said, texts


def test_an_export_names_what_it_cannot_read_and_goes_on(site):
    archived, damaged, _ = threads = [site.alice.thread() for _ in range(3)]
    for thread in threads:
        thread.wait(said("hi"))
    ok(site.alice.put("/store/items", json={"namespace": ["notes"], "key": "a", "value": {}}), 204)
    site.expire(archived)
    (file,) = site.objects()
    file.write_bytes(b"damaged")
    site.sql("UPDATE checkpoint_blobs SET type = 'unknown' WHERE thread_id = %s", damaged.id)

    lines = [json.loads(line) for line in site.alice.get("/export").iter_lines()]

    kinds = [list(dict.fromkeys(one["type"] for one in lines if one.get("thread_id") == t.id)) for t in threads]
    assert kinds == [["archive_unavailable"], ["thread", "history_unavailable", "run"], ["thread", "state", "run"]]
    assert (lines[0]["thread_id"], texts(lines[0]["values"])[0]) == (damaged.id, "hi")
    assert [line["type"] for line in lines[-2:]] == ["memory", "end"]
