"""What a seed's graph and policy look like. The server builds the graph from this, and the ledger reads it."""

import random
from dataclasses import dataclass, field

LARGE = 1000  # above this amount, a policy with a rule takes two people

WEIGHTS = {
    "gate": 7,  # a node that asks, perhaps other work, and a node that pays
    "inline": 1,  # one node that asks and pays
    "breakpoint": 2,
    "starred": 1,  # a subgraph with a breakpoint at "*"
    "caller": 1.2,  # one node that asks, and then calls a subgraph with a breakpoint
    "deferred": 1.5,
    "send": 1,
    "tasks": 1.5,
    "handler": 0.7,
    "tools": 1,
    "agent": 1.5,
    "child": 2.5,
    "question": 1.5,
    "work": 1,
    "recall": 1.3,
    "parallel": 4,
    "loop": 1.5,
    "subgraph": 5,
}
CONTAINERS = ("parallel", "loop", "subgraph")
STYLES = {
    "gate": ["plain", "plain", "plain", "cached", "client_written"],
    "breakpoint": ["before", "after"],
    "starred": ["before", "after"],
    "agent": ["batched", "per_call"],
    "child": ["asks", "asks", "pays"],  # the parent does the other
    "subgraph": ["node", "node", "called", "in_tool", "twice", "sent", "sent"],
}
GATES = dict.fromkeys(["gate", "inline", "breakpoint", "starred", "caller", "deferred", "handler", "child"], 1)
GATES |= dict.fromkeys(["send", "tasks", "tools", "agent"], 2)


@dataclass
class Block:
    kind: str
    name: str  # its nodes' names start with this, and no other block's do
    style: str
    level: str  # the subgraph or child that it is in, or "" at the top
    concurrent: bool  # other nodes may be in flight beside it
    parts: list[list[Block]] = field(default_factory=list)
    remembers: bool = False  # its subgraph is compiled with `checkpointer=True`
    calls: int = 1  # how often the subgraphs around it run it, each time that they are reached

    @property
    def gates(self):
        return [f"{self.name}.{number}" for number in range(GATES.get(self.kind, 0))]

    @property
    def gate_inside(self):
        """For a child that asks: the block on whose approval the parent pays."""
        return next(block for block in self.parts[0] if block.gates)

    def __str__(self):
        inside = " | ".join(" > ".join(map(str, part)) for part in self.parts if part)
        kind = "/".join(filter(None, [self.kind, self.style, "remembers" * self.remembers]))
        return f"{self.name}:{kind}" + (f"({inside})" if inside else "")


def walk(blocks):
    for block in blocks:
        yield block
        for part in block.parts:
            yield from walk(part)


class Plan:
    def __init__(self, seed, quorum):
        self.seed, self.graph_id = seed, f"graph{seed}"
        self._random, self._kinds, self._calls = random.Random(f"plan {seed}"), [], 1
        self.reviewers = self._random.random() < 0.65
        # Without reviewers a "no" reaches the graph, which must act on it. With them, the gateway must.
        self.honours_answer = not self.reviewers or self._random.random() < 0.25
        rule = self._random.choice(["one", "one", "one", "two", "two if large"])
        self.rule = rule if quorum and self.reviewers else "one"
        self.drafts = self.reviewers and seed % 2 == 1  # some nodes ask about another amount when they are re-entered
        self.blocks = self._sequence(self._random.choice([1, 1, 2, 2, 3]), 0, "", False)
        if not any(block.gates for block in walk(self.blocks)):
            self.blocks.append(self._block("gate", 0, "", False))
        self.by_name = {block.name: block for block in walk(self.blocks)}
        self.child = next((block for block in walk(self.blocks) if block.kind == "child"), None)

    def block_of(self, gate):
        return self.by_name[gate.partition(".")[0]]

    def has(self, *features):
        return any(block.kind in features or block.style in features for block in self.by_name.values())

    def people_needed(self, amount=None):
        """With no amount, as for a breakpoint or a retry, the strictest rule holds."""
        return 1 if self.rule == "one" or (self.rule == "two if large" and amount and amount <= LARGE) else 2

    def graph_ids(self):
        """The twin is the same graph under another name."""
        return [self.graph_id, f"{self.graph_id}_twin"] + [f"{self.graph_id}_child"] * bool(self.child)

    def policy(self):
        lines = []
        for graph_id in self.graph_ids():
            blocks = self.child.parts[0] if graph_id.endswith("_child") else self.blocks
            lines += [f"[graphs.{graph_id}]", f"questions = {questions_in(blocks)}"]
            lines += ['reviewers = ["finance"]'] * self.reviewers + ["approvals_required = 2"] * (self.rule == "two")
            if self.rule == "two if large":
                lines += [f"[[graphs.{graph_id}.approval_rules]]", 'field = "amount"', f"above = {LARGE}"]
                lines += ["approvals_required = 2"]
        return "\n".join(lines) + "\n"

    def __str__(self):
        policy = f"reviewers, {self.rule}" if self.reviewers else "no reviewers"
        answer = "honours" if self.honours_answer else "ignores"
        return f"{' > '.join(map(str, self.blocks))}  [{policy}; {answer} the answer]"

    def _sequence(self, length, depth, level, concurrent):
        blocks = []
        for _ in range(length):
            barred = set(CONTAINERS if depth >= 2 or len(self._kinds) > 6 else ())
            barred |= {"child"} if "child" in self._kinds or self._calls > 1 else set()
            kinds = [kind for kind in WEIGHTS if kind not in barred]
            (kind,) = self._random.choices(kinds, [WEIGHTS[kind] for kind in kinds])
            blocks.append(self._block(kind, depth, level, concurrent))
        return blocks

    def _block(self, kind, depth, level, concurrent):
        choose, name = self._random.choice, f"b{len(self._kinds):02}"
        self._kinds.append(kind)
        block = Block(kind, name, choose(STYLES.get(kind, [""])), level, concurrent, calls=self._calls)
        block.remembers = kind in ("subgraph", "starred", "caller") and self._random.random() < 0.55

        def some(options, level=level):
            return [self._block(kind, depth + 1, level, concurrent) for kind in choose(options)]

        if kind == "gate":
            block.parts = [some([[], [], ["work"], ["question"], ["question"], ["question", "work"]])]
        elif kind == "child" and block.style == "pays":
            block.parts = [some([["question"], ["question"], ["work"]], name)]
        elif kind == "child":
            block.parts = [some([["gate"], ["gate"], ["question", "gate"], ["gate", "question"]], name)]
        elif kind == "parallel":
            block.parts = [self._sequence(choose([1, 1, 2]), depth + 1, level, True)]
            question = self._random.random() < 0.5
            other = [self._block("question", 2, level, True)] if question else self._sequence(1, depth + 1, level, True)
            block.parts.append(other)
        elif kind == "caller":
            block.parts = [some([["breakpoint"], ["breakpoint"], ["starred"], ["breakpoint", "question"]], name)]
        elif kind == "loop" and depth == 0 and self._random.random() < 0.4:
            block.parts = [some([["subgraph"]])]
        elif kind == "loop":
            block.parts = [self._sequence(1, depth + 1, level, concurrent)]
        elif kind == "subgraph":
            self._calls *= 2 if block.style in ("twice", "sent") else 1
            block.parts = [self._sequence(choose([1, 2]), depth + 1, name, concurrent or block.style == "sent")]
            self._calls = block.calls
        return block


def questions_in(blocks):
    return [f"{block.name}_question" for block in walk(blocks) if block.kind == "question"]
