"""A user's words stay out of the log when their input is refused."""

from tests.helpers import User, eventually, said, unique


def test_a_refused_superstep_leaves_no_words_in_the_log(gateway, alice):
    words = unique()
    steps = [
        {"updates": [{"values": given, "as_node": "reply"}]} for given in (said("x"), {"messages": [{"text": words}]})
    ]
    assert alice.post("/threads", json={"metadata": {"graph_id": "chat"}, "supersteps": steps}).is_client_error
    assert [line["event"] for line in gateway.logs(user_id=alice.name) if words in str(line)] == []


def test_refused_input_to_a_factory_leaves_no_words_in_the_log(launch, project):
    source = "from chats import chat\n\ndef make(config):\n    return chat\n"
    gateway = launch(config=project(graphs={"made": "./made.py:make"}, files={"made.py": source}))
    user, words = User(gateway), unique()
    user.thread("made").send({"messages": [{"text": words}]})
    eventually(lambda: gateway.logs(event="run_finished"))
    assert [line["event"] for line in gateway.logs(user_id=user.name) if words in str(line)] == []
