"""Our statements wait for a row's lock and then read it anew, which only read committed allows."""

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.helpers import User, at_once, said, sql, texts


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_a_database_with_a_stricter_default_works(launch, new_database, project, level):
    url = new_database()
    sql(url, f"ALTER DATABASE {conninfo_to_dict(url)['dbname']} SET default_transaction_isolation = '{level}'")
    replicas = launch(2, url=url, config=project("chat"))
    thread = User(replicas[0]).thread()
    senders = [thread.by(thread.user.but(replica)) for replica in replicas * 10]
    at_once(lambda one=one: one.wait(said("hi"), multitask_strategy="enqueue") for one in senders)
    assert len(texts(thread.state()["values"])) == 40
