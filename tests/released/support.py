import subprocess
from pathlib import Path

from tests.helpers import ADMIN, Thread, User, ok, sql

FOLDER = Path(__file__).parent
CONFIG = FOLDER / "langgraph.json"


def postgres_program(name, url, *arguments, **options):
    """The server's own, since a client must be no older than it."""
    (programs,) = sql(url, "SELECT setting FROM pg_config WHERE name = 'BINDIR'")
    return subprocess.check_output([f"{programs['setting']}/{name}", "--dbname", url, *arguments], **options)


def threads_of(gateway, places):
    return {name: Thread(User(gateway, "alice"), *place) for name, place in places.items()}


def answers(gateway, threads):
    """All that the API says of what is stored."""
    alice, bob, admin = User(gateway, "alice"), User(gateway, "bob"), User(gateway, "admin", permissions=[ADMIN])
    return {
        "threads": {name: [one.get(), one.history(), one.runs()] for name, one in threads.items()},
        "approvals": alice.inbox(),
        "shared": ok(bob.get(threads["chat"].path)),
        "task": ok(alice.put("/tasks/order/7")),
        "memory": ok(alice.post("/store/items/search", json={"namespace_prefix": []})),
        "assistants": ok(alice.post("/assistants/search", json={"name": "mine"})),
        "crons": ok(alice.post("/runs/crons/search", json={})),
        "holds": ok(admin.get("/admin/holds")),
        "audit": ok(admin.get("/audit", params={"thread_id": threads["paid"].id})),
    }
