"""Says who can get a graph past each of its interrupts, so that a team learns it before production does."""

from collections.abc import Iterator

from threadgate.langgraph_adapter.interrupts import stops_in
from threadgate.project.graphs import Graph
from threadgate.project.policy import FILE_NAME, GraphPolicy


def describe_stops(graph_id: str, graph: Graph, rules: GraphPolicy) -> Iterator[str]:
    """A sentence for the stops that are approvals, and one for those that are questions."""
    approvals: list[str] = []
    questions: list[str] = []
    for path, is_breakpoint in stops_in(graph):
        name = " > ".join(path)
        if is_breakpoint:
            approvals.append(f"{name} (a breakpoint)")
        else:
            (approvals if rules.questions.isdisjoint(path) else questions).append(name)
    if approvals:
        roles = f" and one of the roles {', '.join(sorted(rules.reviewers))}" if rules.reviewers else ""
        yield (
            f"{graph_id} needs thread:approve{roles} to go on from: {', '.join(approvals)}."
            f" If a node only asks the user something, list it under `questions` in {FILE_NAME}."
        )
    if questions:
        reviews = " A review by HumanInTheLoopMiddleware is an approval there too." if rules.reviewers else ""
        yield f"{graph_id} needs only thread:resume to go on from: {', '.join(questions)}.{reviews}"
