"""What `threadgate dev` keeps between starts, in ./.threadgate."""

import fcntl
import hashlib
import os
import secrets
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from threadgate.auth.tokens import DEV_ISSUER
from threadgate.cli.options import DEFAULT_CONFIG
from threadgate.errors import StartupError
from threadgate.project.manifest import load_manifest
from threadgate.settings import IssuerSettings, Settings, load_settings

FOLDER = Path(".threadgate")
_SECRET, _LOCK, _DATABASE = FOLDER / "secret", FOLDER / "lock", FOLDER / "database_url"


def claim_folder() -> None:
    """Makes the folder if need be, and locks it for as long as this process lives."""
    try:
        FOLDER.mkdir(mode=0o700, exist_ok=True)
        fcntl.lockf(os.open(_LOCK, os.O_CREAT | os.O_WRONLY, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartupError("`threadgate dev` is already running in this folder.") from None
    except OSError as error:
        raise StartupError(f"Cannot keep data in {FOLDER.resolve()}: {error.strerror}.") from None
    (FOLDER / ".gitignore").write_text("*\n")
    _SECRET.touch(mode=0o600)
    if not _SECRET.read_text():
        _SECRET.write_text(secrets.token_hex(32))


def dev_issuer() -> IssuerSettings:
    return IssuerSettings(
        jwt_issuer=[DEV_ISSUER], jwt_audience=["threadgate"], jwt_secret=SecretStr(_SECRET.read_text())
    )


def signing_settings() -> IssuerSettings:
    settings = load_settings()
    return dev_issuer() if not settings.jwt_secret and _SECRET.exists() else settings


def for_dev(settings: Settings, database_url: str) -> Settings:
    """Whatever .env says of production's database, archive and issuers, none of it is used."""
    database = {"database_url": SecretStr(database_url), "database_schema": None, "migrate_on_start": True}
    others: dict[str, Any] = {"extra_issuers": [], "archive_url": None, "shutdown_grace_seconds": 1}
    return settings.model_copy(update=vars(dev_issuer()) | database | others)


def announce_database(url: str) -> None:
    _DATABASE.write_text(url)


def command_settings(**overrides: Any) -> Settings:
    """Load the settings. If they name no database, use that of a `threadgate dev` running in this folder."""
    settings = load_settings(**overrides)
    if settings.database_url is None and _DATABASE.exists():
        with _LOCK.open("a") as lock:
            try:
                os.lockf(lock.fileno(), os.F_TEST, 0)
            except BlockingIOError, PermissionError:
                return for_dev(settings, _DATABASE.read_text())
    return settings


def settings_in_project(config: Path, **overrides: Any) -> Settings:
    """Loads settings for a command that needs no graph, and sets the project's variables, such as a bucket's keys."""
    settings = command_settings(**overrides)
    if config != DEFAULT_CONFIG or config.exists():
        with redirect_stdout(sys.stderr):  # a warning must not land in the output of `inspect --json`
            load_manifest(config).prepare_process()
    return settings


def database_home() -> Path:
    if os.geteuid() != 0:
        return FOLDER / "postgres"
    # Root runs PostgreSQL as `nobody`, who cannot enter root's folders.
    shared = Path("/var/lib/threadgate")
    shared.mkdir(exist_ok=True)
    shared.chmod(0o711)
    return shared / hashlib.sha256(_SECRET.read_bytes()).hexdigest()[:16]
