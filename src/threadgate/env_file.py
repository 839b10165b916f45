"""Reads a .env file. python-dotenv alone skips a line that it cannot parse, and with it perhaps a protection."""

import io
from pathlib import Path

from dotenv import dotenv_values
from dotenv.parser import Binding, parse_stream

from threadgate.errors import StartupError

PREFIX = "THREADGATE_"


def read_env_file(file: Path) -> dict[str, str]:
    """The file's variables, or none if there is no such file."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except FileNotFoundError, IsADirectoryError:  # a virtual environment may be named .env
        return {}
    except OSError as error:
        raise StartupError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeError:
        raise StartupError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    values = {name: value for name, value in dotenv_values(stream=io.StringIO(text)).items() if value is not None}
    for entry in parse_stream(io.StringIO(text)):
        if problem := _problem(entry, values):
            source, line = entry.original  # it begins with the empty lines before it
            line += source.removesuffix(source.lstrip()).count("\n")
            raise StartupError(f"{file}, line {line}: {problem}.")
    return values


def _problem(entry: Binding, values: dict[str, str]) -> str | None:
    """The line itself is never shown: it may hold a secret."""
    name, value = entry.key or "", entry.value
    if entry.error or (PREFIX in name.upper() and (value is None or not name.isidentifier())):
        return 'write it as NAME=value, with at most one pair of quotes around the whole value, such as NAME="a,b"'
    if name.upper() == f"{PREFIX}ENV_FILE":
        return f"{name} works only in the environment"
    if name.upper().startswith(PREFIX) and value and "${" in value and ":-" not in value and not values.get(name):
        return f"{name} would be empty, because {value} has no value"
    return None
