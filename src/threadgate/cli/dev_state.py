"""What `threadgate dev` keeps between starts, in ./.threadgate."""

import fcntl
import hashlib
import os
import secrets
from pathlib import Path

from pydantic import SecretStr

from threadgate.errors import StartupError
from threadgate.settings import IssuerSettings, load_settings

FOLDER = Path(".threadgate")
_SECRET = FOLDER / "secret"


def claim_folder() -> None:
    """Makes the folder if need be, and locks it for as long as this process lives."""
    try:
        FOLDER.mkdir(mode=0o700, exist_ok=True)
        fcntl.lockf(os.open(FOLDER / "lock", os.O_CREAT | os.O_WRONLY, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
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
        jwt_issuer=["threadgate-dev"], jwt_audience=["threadgate"], jwt_secret=SecretStr(_SECRET.read_text())
    )


def signing_settings() -> IssuerSettings:
    settings = load_settings()
    return dev_issuer() if not settings.jwt_secret and _SECRET.exists() else settings


def database_home() -> Path:
    if os.geteuid() != 0:
        return FOLDER / "postgres"
    # Root runs PostgreSQL as `nobody`, who cannot enter root's folders.
    shared = Path("/var/lib/threadgate")
    shared.mkdir(exist_ok=True)
    shared.chmod(0o711)
    return shared / hashlib.sha256(_SECRET.read_bytes()).hexdigest()[:16]
