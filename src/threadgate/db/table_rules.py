"""What a declaration in db/thread_tables.py can say about a table, and the SQL that follows from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, slots=True)
class Copy:
    """How a table's rows go into a copy of their thread. A column that is not named here gets its default.

    The SQL in `changed` and `where` runs inside `copy_thread`, and may use its arguments: `tenant`, `person` (who owns
    the copy) and `blank_request`. `source` is the original's row in `threads`. These names, and `original`, `owner` and
    `target`, hide a column of the same name, so write that as `table.column`.
    """

    # The columns that keep their values, separated by spaces.
    unchanged: str
    changed: Mapping[str, str] = field(default_factory=dict)
    where: str = "true"
    order_by: str | None = None


@dataclass(frozen=True, slots=True)
class Export:
    """Exports each row as one line of this type, to anyone who may read the thread. A bytea column must hold JSON."""

    line_type: str
    # Separated by spaces.
    columns: str
    # It must give the thread's rows one order, because they are read in pages.
    order_by: str


# Lines that have the shape, and the rules of visibility, of an API response. privacy/export.py builds them.
ApiExport = Literal["thread", "state", "run", "approval"]


@dataclass(frozen=True, slots=True)
class UserErasure:
    """What erasing a user does to their rows in other users' threads, live or archived. The table needs a tenant_id."""

    # A row is the user's if one of these text columns names them, or one of these text[] columns lists them.
    named_in: tuple[str, ...] = ("user_id",)
    listed_in: tuple[str, ...] = ()
    # The columns to set to NULL. Without any, the row is deleted.
    clear: tuple[str, ...] = ()
    # Some of those columns, each with SQL for the live rows in which others still rely on it.
    keep_while: tuple[tuple[str, str], ...] = ()
    # "unless_held" spares threads on legal hold. "always" does not, and also serves a tenant's erasure, for rows that
    # have no thread. "on_withdrawal" leaves live rows to `withdraw_requests`, which holds the thread's lock. That
    # function names its tables itself, so it would erase nothing from a new one.
    when: Literal["unless_held", "always", "on_withdrawal"] = "unless_held"
    # SQL for the live rows that are not in use. No archived row is.
    idle: str = "true"


@dataclass(frozen=True, slots=True, kw_only=True)
class ThreadTable:
    """A table whose rows belong to a thread. None means that the operation leaves the table out."""

    name: str
    copy: Copy | None
    # The large columns, which count towards storage budgets beside a fixed amount for each row.
    size: tuple[str, ...] | None
    export: Export | ApiExport | None
    archive: bool
    user_erasure: UserErasure | None
    # The rows have a run_id and no thread_id, and are deleted with their run. They can be sized and archived.
    belongs_to_run: bool = False

    @property
    def source(self) -> str:
        """The FROM clause that gives the table's rows a thread_id."""
        return f"{self.name} JOIN runs USING (run_id)" if self.belongs_to_run else self.name


def copy_statements(tables: Sequence[ThreadTable]) -> str:
    """Builds the INSERTs of the SQL function `copy_thread`."""
    statements = []
    for table in tables:
        if copy := table.copy:
            unchanged = {column: f"{table.name}.{column}" for column in copy.unchanged.split()}
            values = {"thread_id": "target", **unchanged, **copy.changed}
            order = f" ORDER BY {copy.order_by}" if copy.order_by else ""
            statements.append(
                f"INSERT INTO {table.name} ({', '.join(values)}) SELECT {', '.join(values.values())}"
                f" FROM {table.name} WHERE thread_id = original AND ({copy.where}){order};"
            )
    return "\n".join(statements)


def size_query(tables: Sequence[ThreadTable]) -> str:
    """Builds the query of the SQL function `stored_bytes`, which gives one size for each row."""
    selects = []
    for table in tables:
        if table.size is not None:
            sizes = " + ".join(f"coalesce(pg_column_size({table.name}.{column}), 0)" for column in table.size)
            selects.append(f"SELECT {sizes or 0} FROM {table.source} WHERE thread_id = ANY (family)")
    return "\nUNION ALL ".join(selects)


def versions_query(tables: Sequence[ThreadTable]) -> str:
    """Builds the query of the SQL function `archive_version`, which gives the transaction that wrote each row."""
    archived = (table for table in tables if table.archive)
    return "\nUNION ALL ".join(
        f"SELECT {one.name}.xmin FROM {one.source} WHERE thread_id = ANY (family)" for one in archived
    )
