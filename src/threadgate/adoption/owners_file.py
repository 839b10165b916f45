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
from threadgate.auth.issuers import tenants_of
from threadgate.errors import StartupError
from threadgate.settings import Settings

COLUMNS = ("thread", "tenant", "user", "graph")
_LINES_ABOVE_HEADER = 30
# What a spreadsheet makes of an id that it takes for a number. The digits that it dropped cannot be had back.
_MANGLED_NUMBER = re.compile(r"\d[.,]\d+E\+\d+|\dE\+\d+|\d+[.,]0+|\d{1,3}([,\xa0\u202f]\d{3})+", re.IGNORECASE)
# What databases, programs and spreadsheets write where they have no value. A spreadsheet's errors vary by language.
_NO_VALUE = re.compile(
    r"[(<\[]?(null|none|nil|nan|nat|n/?a|undefined|unknown|blank|empty|\\N|[-?\u2013\u2014]+)[)>\]]?"
    r"|#([^\W\d]|/)[\w/]*[!?]|#(N/\w|NV|NB)|#+|Err:\d+",
    re.IGNORECASE,
)
# How exports keep a spreadsheet from taking an id for a number.
_MARKED_AS_TEXT = re.compile(r'="([^"]*)"')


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
            elif problem := next(filter(None, map(_check_cell, COLUMNS, values, strict=True)), None):
                problems.append((line, problem))
            else:
                claims.append(Claim(line, *map(_text_of, values)))
    except csv.Error as error:
        raise StartupError(f"{file} cannot be read as CSV: {error}.") from None
    return claims, problems


def unknown_tenants(claims: list[Claim], settings: Settings) -> list[tuple[int, str]]:
    """The lines whose tenant no token can name, so that their threads would be out of reach for good."""
    if not tenants_of(settings):
        return []
    allowed = tenants_of(settings).union(*map(tenants_of, settings.extra_issuers))
    return [
        (claim.line, f"the settings do not allow the tenant {claim.tenant_id!r}")
        for claim in claims
        if claim.tenant_id not in allowed
    ]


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


def _text_of(cell: str) -> str:
    return marked[1] if (marked := _MARKED_AS_TEXT.fullmatch(cell)) else cell


def _check_cell(column: str, cell: str) -> str | None:
    value = _text_of(cell)
    if not value:
        return f"the {column} is empty"
    if not is_identifier(value):
        return f"the {column} {value[:60]!r} is not printable text of at most {MAX_ID_LENGTH} characters"
    if value != cell:
        return None  # marked as text, so meant as written
    # A wrong thread or graph is not found later, but any text can be an owner.
    if column in ("tenant", "user") and (doubt := _doubt_about_owner(value)):
        return f'the {column} {value!r} {doubt}. Correct it, or write ="{value}" if that is the id'
    if column != "graph" and _MANGLED_NUMBER.fullmatch(value):
        return f"the {column} {value!r} was saved as a number. Format the column as text, and enter its ids again"
    return None


def _doubt_about_owner(value: str) -> str | None:
    if _NO_VALUE.fullmatch(value):
        return "stands for a missing value"
    if value.startswith("="):
        return "is a formula"
    if value.startswith(("'", '"', "\u2018", "\u201c")):
        return "begins with a quote"
    return None
