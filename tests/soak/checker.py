"""Compares what the users sent and saw with what the database holds."""

from collections import defaultdict

from tests.faults.support import whole_log
from tests.helpers import Thread, User, sql


def find_violations(url, replicas, turns, effects):
    by_thread = defaultdict(list)
    for turn in turns:
        by_thread[turn.thread_id].append(turn)
    runs = {str(row["run_id"]): row for row in sql(url, "SELECT run_id, status, breaks, error FROM runs")}
    found = [f"run {run_id} was not asked for" for run_id in runs.keys() - {turn.run_id for turn in turns}]
    forks = "SELECT thread_id FROM checkpoints GROUP BY thread_id, parent_checkpoint_id HAVING count(*) > 1"
    found += [f"thread {row['thread_id']} forked" for row in sql(url, forks)]
    found += [f"thread {row['thread_id']} is busy" for row in sql(url, "SELECT * FROM threads WHERE open_runs > 0")]
    for thread_id, of_thread in by_thread.items():
        thread = Thread(User(replicas[0], of_thread[0].user), thread_id, "steps")
        log = thread.state()["values"]["log"]
        if sorted(log[start : start + 4] for start in range(0, len(log), 4)) != sorted(
            [f"input:{turn.tag}", *whole_log(turn.tag)] for turn in of_thread
        ):
            found.append(f"thread {thread_id} does not hold each turn once and whole: {log}")
        for turn in of_thread:
            found += [f"run {turn.run_id} {fault}" for fault in _faults(turn, runs[turn.run_id], thread, effects)]
    return found


def _faults(turn, run, thread, effects):
    if run["status"] != "success":
        yield f"ended as {run['status']}: {run['error']}"
    if [node for event in turn.events if event.name == "updates" for node in event.data] != [
        "first",
        "second",
        "third",
    ]:
        yield f"lost or repeated a step's event: {turn.events}"
    ids, logged = [event.id for event in turn.events], thread.replay(turn.run_id)
    if ids != sorted(set(ids)) or any(event not in turn.events for event in logged):
        yield f"has a gap in its stream: saw {turn.events}, logged {logged}"
    if not run["breaks"] and turn.events != logged:
        yield "showed events that are not in its log"
    # Only the node that was in flight may run again, once for each attempt that broke.
    if len(effects.of(turn.tag)) > 3 + run["breaks"]:
        yield f"repeated finished nodes: {effects.of(turn.tag)} with {run['breaks']} breaks"


def summarise(url, turns, effects):
    (counts,) = sql(
        url,
        "SELECT count(*) AS runs, count(*) FILTER (WHERE breaks > 0) AS taken_over,"
        " count(*) FILTER (WHERE attempt > breaks + 1) AS handed_over FROM runs",
    )
    return counts | {
        "nodes_run_again": sum(len(effects.of(turn.tag)) - 3 for turn in turns),
        "streams_rejoined": sum(turn.reconnects > 0 for turn in turns),
    }
