"""One seed: random steps, and then entitled people finish or leave every thread."""

from collections import Counter
from dataclasses import dataclass

from tests.oracle import operations as do
from tests.oracle.adoption import adopt
from tests.oracle.plans import Plan
from tests.oracle.server import Server
from tests.oracle.world import Stuck, World

STEPS = 16
MOST_DECISIONS = 150  # more than any generated graph needs
FAULTS = {"fail": 9, "cancel": 2, "rollback": 2, "kill": 0.7}


@dataclass
class Result:
    plan: Plan
    story: list[str]
    violations: list[tuple[str, str]]
    counts: Counter

    def __str__(self):
        found = [f"VIOLATION: {kind}: {detail}" for kind, detail in self.violations]
        return "\n".join([f"seed {self.plan.seed}: {self.plan}", *self.story, *found])


def weights(world, thread):
    """Mostly what moves the thread forward. Once something is approved, mostly what might use the approval again."""
    kinds = {approval["kind"] for _, approval in world.pending(thread)}
    approved, delayed, late = bool(thread.family.permits), bool(world.delayed), world.ledger.step > STEPS / 3
    half_done = approved and "question" in kinds
    return {
        do.answer: 14 * bool(kinds),
        do.refuse: 3 * bool(kinds - {"question"}),
        do.answer_with_update: 1.2 * bool(kinds),
        do.send_input: 0.7 if kinds else 6,
        do.chat: 5 if delayed else 1.5,
        do.same_input_elsewhere: 3 if world.plan.has("cached", "recall") else 0.4,
        do.go_on: 1.2,
        do.steer: 0.6,
        do.edit: 1,
        do.abandon: 14 if "retry" in kinds else 0.6,
        do.replay: 4 if approved else 0.7,
        do.copy: (8 if half_done else 1.3) * (len(world.roots()) < 4),
        do.prune: 0.4,
        do.cancel_waiting: 1.5 * (delayed or thread.busy),
        do.start_delayed: 4 * delayed,
        do.cron: 2 if world.crons else 0.2,
        do.archive_and_restore: 0.6 if half_done else 0.1,
        do.shut_out: 2.5 if delayed else late * (0.7 if kinds else 0.1),
        do.peek: 0.5,
    }


def take_step(world):
    roots = [one for one in world.roots() if one.owner is not world.foreigner]
    if not roots:
        return
    (thread,) = world.random.choices(roots, [1 + 2 * bool(world.pending(one)) for one in roots])
    table = weights(world, thread)
    (operation,) = world.random.choices(list(table), list(table.values()))
    if operation in (do.answer, do.send_input, do.go_on):
        maybe_arm(world, new_turn=operation is do.send_input)
    operation(world, thread)


def maybe_arm(world, new_turn):
    # A kill costs seconds, so many go to turns that have quick results to lose.
    if new_turn and world.plan.has("tasks") and world.random.random() < 0.35:
        world.arm("kill", after=world.random.randint(3, 5))
    elif world.random.random() < 0.33:
        (fault,) = world.random.choices(list(FAULTS), list(FAULTS.values()))
        world.arm(fault, after=world.random.choice([0, 2, 4, 4, 9]))


def finish(world, root):
    """Says yes to everything. A refusal is right only if the requester has been shut out."""
    for number in range(MOST_DECISIONS):
        if not (pending := world.pending(root)):
            return
        # Reviewers take turns, since an approval may need two.
        reviewers = [world.reviewer, world.second][:: 1 if number % 2 else -1] * world.plan.reviewers
        tries = (
            do.decide(world, thread, approval, person)
            for thread, approval in sorted(pending, key=lambda pair: pair[1]["kind"] != "retry")
            for person in [*reviewers * (approval["kind"] != "question"), world.watcher(root)]
        )
        if not any(tries):
            people = [(world.ledger.people[approval["requested_by"]], thread) for thread, approval in pending]
            if all(world.ledger.in_good_standing(*pair) for pair in people):
                world.ledger.violation("nothing that is pending can be decided", root.label)
            return
    world.ledger.violation("approvals never end", root.label)


def leave(world, root):
    watcher = world.watcher(root)
    for run in world.look(root, "/runs") if root.busy else ():
        if run["status"] == "pending":
            world.call(watcher, root, "POST", f"/threads/{root.id}/runs/{run['run_id']}/cancel", wait=1)
            world.settle(root)
    if root.pending and world.random.random() < 0.5:
        do.abandon(world, root, watcher, world.plan.graph_id)
    given = do.new_input(world, chatting=True)
    world.run(watcher, root, "chat", {watcher.name}, input=given)
    world.settle(root)
    state = world.look(root, "/state")
    if root.pending or state["next"] or not given["said"].items() <= state["values"].get("said", {}).items():
        world.ledger.violation("the thread cannot be left", f"{root.label} waits before {state['next']}")


def play(server, plan):
    world = World(server, plan)
    try:
        # The stock saver has no child threads, and no record of which of a ToolNode's calls have finished.
        if world.random.random() < 0.08 and not plan.has("child", "tools"):
            adopt(world)
        else:
            first = world.grantee if world.random.random() < 0.35 else world.owner
            thread = world.new_thread(world.owner)
            maybe_arm(world, new_turn=True)
            do.send_input(world, thread, first)
        for _ in range(STEPS):
            take_step(world)
        while world.delayed:
            do.start_delayed(world, None)
        for root in world.roots():
            if root.owner is not world.foreigner and world.random.random() < 0.75:
                finish(world, root)
            leave(world, root)
        for root in world.roots()[:1]:
            do.peek(world, root)
            if plan.reviewers:  # last, because the graph may then refuse the thread
                do.waive_through_another_graph(world, root)
    except Stuck as error:
        world.ledger.violation("the scenario cannot go on", str(error))
    except Exception as error:
        error.add_note(str(Result(plan, world.story, world.ledger.violations, world.ledger.counts)))
        raise
    finally:
        world.log.disarm()
    return Result(plan, world.story, world.ledger.violations, world.ledger.counts)


def play_all(seeds, folder, database_url, quorum=True):
    plans = [Plan(seed, quorum) for seed in seeds]
    server = Server(plans, folder, database_url)
    with server.gateway:
        for plan in plans:
            yield play(server, plan)
