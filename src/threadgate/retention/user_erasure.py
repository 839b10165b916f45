"""Applies each table's declared `UserErasure`: as a statement for live rows, or directly to an archive's records.

Both forms only interpret the declaration. What is erased is decided in db/thread_tables.py alone.
"""

import re
from collections.abc import Iterator

from threadgate.db.table_rules import UserErasure
from threadgate.db.thread_tables import THREAD_TABLES
from threadgate.retention.snapshot import Record, Snapshot
from threadgate.retention.tables import declaration_of

_ARRAY_ITEM = re.compile(r'"((?:[^"\\]|\\.)*)"|([^{},]+)', re.DOTALL)


def erasure_statements(*, despite_hold: bool, whole_tenant: bool = False) -> Iterator[str]:
    """Yields the statements that erase `user_id` of `tenant_id` from the tables that a hold does, or does not, keep."""
    for table in THREAD_TABLES:
        rule = table.user_erasure
        if rule is None or rule.when != ("always" if despite_hold else "unless_held"):
            continue
        theirs = [f"{column} = %(user_id)s" for column in rule.named_in]
        theirs += [f"%(user_id)s = ANY ({column})" for column in rule.listed_in]
        conditions = ["tenant_id = %(tenant_id)s", rule.idle]
        if not whole_tenant:
            conditions.append(" OR ".join(theirs))
        if not despite_hold:
            conditions.append("thread_id IS NULL OR NOT is_held(thread_id)")
        kept = {column: f"CASE WHEN {condition} THEN {column} END" for column, condition in rule.keep_while}
        cleared = ", ".join(f"{column} = {kept.get(column, 'NULL')}" for column in rule.clear)
        change = f"UPDATE {table.name} SET {cleared}" if cleared else f"DELETE FROM {table.name}"
        yield f"{change} WHERE ({') AND ('.join(conditions)})"


def erase_from_snapshot(snapshot: Snapshot, user_id: str) -> None:
    """Erases a user from an archived thread of someone else. No archived thread is on hold."""
    for name, records in snapshot.tables.items():
        if (rule := declaration_of(name).user_erasure) is None:
            continue
        if rule.clear:
            for record in records:
                if user_id in _users_in(record, rule):
                    record.update(dict.fromkeys(rule.clear))
        else:
            records[:] = [record for record in records if user_id not in _users_in(record, rule)]
    remaining_runs = {run["run_id"] for run in snapshot.tables.get("runs", ())}
    for name, records in snapshot.tables.items():
        if declaration_of(name).belongs_to_run:
            records[:] = [record for record in records if record["run_id"] in remaining_runs]


def guests_of(snapshot: Snapshot) -> list[str]:
    """Lists the users, other than its owner, whose erasure would change an archived thread."""
    users: set[str] = set()
    for name, records in snapshot.tables.items():
        if rule := declaration_of(name).user_erasure:
            users.update(*(_users_in(record, rule) for record in records))
    return sorted(users - {snapshot.thread["user_id"]})


def _users_in(record: Record, rule: UserErasure) -> set[str]:
    users = {user for column in rule.named_in if (user := record.get(column))}
    for column in rule.listed_in:  # in PostgreSQL's text form, such as {ann,"bo \"b\" li"}
        for quoted, plain in _ARRAY_ITEM.findall(record.get(column) or ""):
            users.add(plain or re.sub(r"(?s)\\(.)", r"\1", quoted))
    return users
