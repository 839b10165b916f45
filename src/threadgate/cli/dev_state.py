"""What `threadgate dev` keeps between starts, in ./.threadgate."""

import hashlib
import os
import secrets
from pathlib import Path

from pydantic import SecretStr

from threadgate.settings import IssuerSettings, load_settings

FOLDER = Path(".threadgate")
_SECRET = FOLDER / "secret"


def ensure_folder() -> None:
    FOLDER.mkdir(mode=0o700, exist_ok=True)
    (FOLDER / ".gitignore").write_text("*\n")
    if not _SECRET.exists():
        _SECRET.touch(mode=0o600)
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
