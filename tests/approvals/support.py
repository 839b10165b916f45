"""The people of one new tenant, and what they usually do."""

from tests.helpers import ADMIN, APPROVE, CLERK, DELETE, READ, Thread, User, eventually, ok, unique


class Office:
    def __init__(self, gateway):
        self.gateway, self.tenant = gateway, unique("tenant")
        self.clerk = self.person("clerk", permissions=[*CLERK, DELETE])
        self.reviewer, self.second = (
            self.person(name, permissions=[READ, APPROVE], roles=["finance"]) for name in ("fran", "gus")
        )
        self.admin = self.person("admin", permissions=[ADMIN])

    def person(self, name, **claims):
        return User(self.gateway, unique(name), self.tenant, **claims)

    def request(self, graph, given, **body):
        """A thread of the clerk's that has run until it stopped."""
        thread = self.clerk.thread(graph)
        thread.wait(given, **body)
        return thread

    def steerer_of(self, thread):
        """The thread, as a reviewer who has been granted everything sees it."""
        steerer = self.person("steerer", roles=["finance"])
        thread.share(steerer, "run", "resume", "approve")
        return thread.by(steerer)

    def decide(self, thread, decision="approve", *, value=..., about=None, by=None):
        """Decides the thread's one pending approval, or the one with the value `about`, and waits for the outcome."""
        (approval,) = [one for one in eventually(thread.pending) if about in (None, one["value"])]
        decided = ok((by or self.reviewer).decide(approval, decision, **({} if value is ... else {"value": value})))
        eventually(lambda: thread.get()["status"] != "busy")
        return decided


def copy_of(thread):
    return Thread(thread.user, ok(thread.user.post(f"{thread.path}/copy"))["thread_id"], thread.graph)


def before(thread, node):
    return next(state["checkpoint"] for state in thread.history() if state["next"] == [node])


def kinds(thread):
    return [approval["kind"] for approval in thread.pending()]
