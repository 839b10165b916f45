"""What a client may add to a run that bears on its gates: tags, and breakpoints of its own."""

from tests.oracle.plans import walk

NODES = {  # those of a block that a client may name, by its kind
    "breakpoint": ["work", "pay"],
    "subgraph": ["sub"],
    "starred": ["sub"],
    "question": ["question"],
    "send": ["fork"],
    **{kind: ["ask", "pay"] for kind in ("gate", "deferred", "handler", "child", "caller")},
    **{kind: ["ask"] for kind in ("inline", "tasks")},
}
TAGS = [["langsmith:hidden"], ["langsmith:hidden"], ["langsmith:hidden", "nostream"], ["nostream"]]


def some_node(world):
    top = [block for block in walk(world.plan.blocks) if not block.level]
    return world.random.choice([f"{one.name}_{role}" for one in top for role in NODES.get(one.kind, ())] or ["chat"])


def own_breakpoints(plan, side):
    blocks = [one for one in walk(plan.blocks) if (one.kind, one.style, one.level) == ("breakpoint", side, "")]
    return [f"{one.name}_{'pay' if side == 'before' else 'work'}" for one in blocks]


def some_options(world, new_turn=False):
    """Only a new turn gets lists of nodes. Those replace the graph's own breakpoints, and may leave some out."""
    chance, options = world.random.random, {}
    for side in ("before", "after"):
        own = own_breakpoints(world.plan, side)
        if chance() < (0.4 if own and new_turn else 0.04):
            lists = [[*own, some_node(world)], [some_node(world)]] * new_turn
            options[f"interrupt_{side}"] = world.random.choice(["*", "*", *lists])
    if chance() < (0.6 if options else 0.2):
        options["config"] = {"tags": world.random.choice(TAGS)}
    return options


def leaves_out_breakpoints(plan, body):
    sent = {side: body.get(f"interrupt_{side}", "*") for side in ("before", "after")}
    return any(nodes != "*" and set(own_breakpoints(plan, side)) - set(nodes) for side, nodes in sent.items())
