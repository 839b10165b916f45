"""The CSV that says who owns each thread, as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from charset_normalizer import from_bytes

from threadgate.auth.claims import MAX_ID_LENGTH, is_identifier
from threadgate.errors import StartupError

COLUMNS = ("thread", "tenant", "user", "graph")
_LINES_ABOVE_HEADER = 30
# What a spreadsheet makes of an id that it takes for a number. The digits that it dropped cannot be had back.
_MANGLED_NUMBER = re.compile(r"\d[.,]\d+E\+\d+|\dE\+\d+|\d+[.,]0+|\d{1,3}([,\xa0\u202f]\d{3})+", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Claim:
    line: int
    thread_id: str
    tenant_id: str
    user_id: str
    graph_id: str

    @property
    def owner(self) -> tuple[str, str]:
        return self.tenant_id, self.user_id


def read_claims(file: Path) -> tuple[list[Claim], list[tuple[int, str]]]:
    """The claims, and what is wrong with the other lines."""
    # A guess at a legacy code page could give a thread to the wrong user.
    decoded = from_bytes(file.read_bytes(), cp_isolation=["utf_8", "utf_16"], threshold=1).best()
    if decoded is None or not (decoded.bom or decoded.encoding == "utf_8"):
        raise StartupError(f'{file} is not UTF-8 or UTF-16 text. Save it as "CSV UTF-8".')
    try:
        rows, columns, width = _after_header(file, str(decoded))
        claims, problems = [], []
        for line, cells in rows:
            values = [cells[column] if column < len(cells) else "" for column in columns]
            if any(cells[width:]):
                problems.append((line, "it has more cells than the header. Put quotes around a cell with a separator"))
            elif not any(values) or tuple(map(_column_name, values)) == COLUMNS:
                continue
            elif problem := next(filter(None, map(_check_cell, COLUMNS, values)), None):
                problems.append((line, problem))
            else:
                claims.append(Claim(line, *values))
    except csv.Error as error:
        raise StartupError(f"{file} cannot be read as CSV: {error}.") from None
    return claims, problems


def _after_header(file: Path, text: str) -> tuple[Iterator[tuple[int, list[str]]], list[int], int]:
    """The header is the first row that names every column, and it shows the separator too."""
    for separator in ",;\t|":
        rows = _rows(text, separator)
        for line, cells in islice(rows, _LINES_ABOVE_HEADER):
            names = [_column_name(cell) for cell in cells]
            if set(COLUMNS) <= set(names):
                if repeated := [column for column in COLUMNS if names.count(column) > 1]:
                    raise StartupError(f"{file}, line {line}: the header has two columns for the {repeated[0]}.")
                return rows, [names.index(column) for column in COLUMNS], len(cells)
    raise StartupError(f"{file} has no header row with the columns thread_id, tenant_id, user_id and graph_id.")


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [cell.strip() for cell in cells]


def _column_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower().removesuffix("id")


def _check_cell(column: str, value: str) -> str | None:
    if not value:
        return f"the {column} is empty"
    if not is_identifier(value):
        return f"the {column} {value[:60]!r} is not printable text of at most {MAX_ID_LENGTH} characters"
    if column != "graph" and _MANGLED_NUMBER.fullmatch(value):
        return f"the {column} {value!r} was saved as a number. Format the column as text, and enter its ids again"
    return None
