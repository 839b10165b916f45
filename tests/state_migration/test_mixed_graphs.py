"""Migrations on a thread that several graphs have run on."""

from tests.helpers import User, said

PRICES = """
from typing import TypedDict
from effects import line

class State(TypedDict, total=False):
    amounts: list
    seen: list

def to_cents(values):
    return values | {"amounts": [100 * one for one in values["amounts"]]}

price = line(State, ("look", lambda state: {"seen": state["amounts"]}))
"""


def test_a_thread_is_migrated_although_another_graph_ran_on_it_last(launch, project):
    def deploy(policy):
        files = {"prices.py": PRICES, "threadgate.toml": policy}
        return launch(config=project("chat", graphs={"price": "./prices.py:price"}, files=files))

    user = User(old := deploy(""))
    plain, mixed = user.thread("price"), user.thread("price")
    for thread in (plain, mixed):
        thread.wait({"amounts": [5]})
    mixed.wait(said("hello"), assistant_id="chat")
    old.stop()
    user = user.but(deploy('[graphs.price]\nstate_version = 2\nmigrations.2.function = "./prices.py:to_cents"\n'))
    assert [thread.by(user).wait({})["seen"] for thread in (plain, mixed)] == [[500], [500]]
