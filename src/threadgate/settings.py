"""THREADGATE_* variables, from the environment or a .env file in the working directory."""

import difflib
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError

from threadgate.env_file import PREFIX as PREFIX
from threadgate.env_file import read_env_file
from threadgate.errors import StartupError
from threadgate.fields import describe

DEFAULT_MAX_STEPS = 1000

_QUOTES = tuple("\"'\u201c\u201d\u2018\u2019")
# What Kubernetes sets for each service whose name begins with "threadgate".
_SERVICE_LINK = re.compile(r"^\w*(_SERVICE_(HOST|PORT\w*)=|_PORT_\d+_(TCP|UDP|SCTP)\w*=|_PORT=(tcp|udp|sctp)://)")

# A variable that a shell, Compose, Kubernetes or a template should have replaced.
_PLACEHOLDER = re.compile(r"\$\{[^}]*\}|\$\(\w+\)|(?<!\w)\$[A-Za-z_]\w*|(?<!\w)%[A-Z_]{3,}%|\{\{.*\}\}")
# An empty value counts as unset. For these that would drop a protection, and is what a script's missing variable gives.
_NEVER_EMPTY = (
    *("allowed_tenants", "fixed_tenant", "jwt_required_claims", "jwt_algorithms", "claim_"),
    *("webhook_secret", "archive_url"),
)


def _split(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if re.match(r"\s*\[(?![\da-fA-F]*:)", value):  # an IPv6 address has brackets too
        try:
            return json.loads(value)
        except ValueError:
            raise ValueError('write a list as a,b or as a JSON array, such as ["a", "b"]') from None
    parts = [part.strip() for part in value.split(",") if part.strip()]
    if any(part.startswith(_QUOTES) or part.endswith(_QUOTES) or ";" in part for part in parts):
        raise ValueError("separate the entries with commas, and put no quotes around them")
    return parts


def _split_words(value: Any) -> Any:
    parts = _split(value)
    if isinstance(value, str) and not value.lstrip().startswith("[") and any(len(part.split()) > 1 for part in parts):
        raise ValueError('separate the entries with commas. If one has a space, write a JSON array, such as ["a b"]')
    return parts


def _some_tenants(value: Any) -> Any:
    tenants = _split_words(value)
    if isinstance(value, str) and not tenants:
        raise ValueError("names no tenant. Leave it unset to allow any")
    return tenants


def _hours(window: str) -> str:
    if not re.fullmatch(r"(([01]\d|2[0-3]):[0-5]\d)-(?!\1)([01]\d|2[0-3]):[0-5]\d", window):
        raise ValueError("must be two different times of day in UTC, such as 22:00-06:00")
    return window


CommaSeparated = Annotated[list[str], NoDecode, BeforeValidator(_split_words)]
Positive = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, le=10**9)]


class IssuerSettings(BaseModel):
    """Whose tokens are trusted, and where their claims are."""

    model_config = ConfigDict(extra="forbid")

    jwt_issuer: CommaSeparated = []
    jwt_audience: CommaSeparated = []
    jwt_without_audience: bool = False
    jwt_required_claims: dict[str, Any] = {}
    jwt_secret: SecretStr | None = None
    jwks_url: str | None = None
    jwt_algorithms: CommaSeparated = []
    jwt_leeway_seconds: Annotated[float, Field(ge=0, le=300)] = 30
    claim_user: str = "sub"
    claim_tenant: str = "tenant_id"
    claim_session: str = "sid"
    claim_scope: CommaSeparated = ["scope"]
    trust_client_scopes: bool = False
    claim_roles: CommaSeparated = ["roles"]
    user_claims: CommaSeparated = []
    fixed_tenant: str | None = None
    allowed_tenants: Annotated[list[str], NoDecode, BeforeValidator(_some_tenants)] = []


class Settings(BaseSettings, IssuerSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_file_encoding="utf-8-sig", env_ignore_empty=True, extra="ignore"
    )

    extra_issuers: list[IssuerSettings] = []
    auth_recheck_seconds: Seconds = 60

    database_url: SecretStr | None = None
    database_schema: Annotated[str, Field(pattern=r"^[a-z_][a-z0-9_]{0,62}$")] | None = None
    database_pool_size: Annotated[int, Field(ge=2)] = 10
    migrate_on_start: bool = True

    console_client_id: str | None = None
    console_scopes: Annotated[list[str], NoDecode, BeforeValidator(_split)] = ["openid"]  # OAuth itself uses spaces
    console_authorization_parameters: dict[str, str] = {}
    console_authorization_url: str | None = None
    console_token_url: str | None = None

    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"

    cors_origins: CommaSeparated = []
    mount_prefix: str | None = None
    public_paths: CommaSeparated = []
    webhook_allowlist: CommaSeparated = []
    webhook_secret: SecretStr | None = None

    max_body_bytes: Positive = 25 * 1024 * 1024
    max_json_depth: Annotated[int, Field(gt=0, le=230)] = 200
    max_json_values: Positive = 100_000
    max_metadata_bytes: Positive = 64 * 1024
    max_config_bytes: Positive = 256 * 1024
    max_requests_per_user: Positive = 4
    max_streams_per_user: Positive = 2000
    max_page_size: Positive = 1000
    max_steps: Positive = DEFAULT_MAX_STEPS
    max_run_seconds: Seconds = 3600
    max_waiting_runs_per_thread: Positive = 100
    max_waiting_runs_per_tenant: Positive = 10_000
    max_child_depth: Positive = 3
    max_crons_per_user: Positive = 100
    max_runs_per_process: Annotated[int, Field(ge=0)] = 2000
    max_event_backlog_bytes: Positive = 64 * 1024 * 1024

    thread_cache_bytes: Annotated[int, Field(ge=0)] = 128 * 1024 * 1024

    lease_seconds: Annotated[float, Field(ge=1, le=3600)] = 5
    shutdown_grace_seconds: Seconds = 25
    event_retention_seconds: Seconds = 3600
    idempotency_retention_seconds: Seconds = 24 * 3600
    max_denials_per_tenant: Positive = 100_000

    sweep_interval_seconds: Seconds | None = None  # by default that of langgraph.json, or else five minutes
    sweep_grace_seconds: Annotated[float, Field(ge=0, le=10**9)] = 3600
    sweep_threads_per_second: Annotated[float, Field(ge=0)] = 100  # 0 is no limit
    sweep_window: Annotated[str, AfterValidator(_hours)] | None = None
    archive_url: str | None = None

    def database(self) -> str:
        if self.database_url is None:
            raise StartupError(f"Set {PREFIX}DATABASE_URL to a PostgreSQL URL, such as postgresql://user@host/name.")
        return self.database_url.get_secret_value()


def load_settings(**overrides: Any) -> Settings:
    named_file = os.environ.get(f"{PREFIX}ENV_FILE")
    if named_file and not Path(named_file).exists():
        raise StartupError(f"{PREFIX}ENV_FILE names {named_file}, which does not exist.")
    file = ".env" if named_file is None else named_file
    for name, value in [*os.environ.items(), *read_env_file(Path(file)).items()]:
        if name.upper().startswith(PREFIX):
            _check_variable(name.upper(), value)
    try:
        return Settings(**{"_env_file": file, **overrides})
    except ValidationError as error:
        named = [{**e, "loc": (PREFIX + str(e["loc"][0]).upper(), *e["loc"][1:])} for e in error.errors()]
        raise StartupError(describe(named)) from None
    except SettingsError as error:
        raise StartupError(f"A {PREFIX}* variable that must hold JSON does not: {error}.") from None


def _check_variable(name: str, value: str) -> None:
    """Refuse a variable that is unknown or malformed: one that is ignored or misread may drop a protection."""
    field = name.removeprefix(PREFIX).lower()
    if field in Settings.model_fields:
        if value.startswith(_QUOTES) and value.endswith(_QUOTES) and not field.endswith("_secret"):
            raise StartupError(f"{name} has quotes as part of its value. Remove them.")
        if not value.strip() and field.startswith(_NEVER_EMPTY):
            raise StartupError(f"{name} is empty. Give it a value, or remove it to do without.")
        may_hold_anything = field.endswith("_secret") or field == "database_url"
        if (_PLACEHOLDER.fullmatch if may_hold_anything else _PLACEHOLDER.search)(value):
            raise StartupError(f"{name} holds the name of a variable in place of its value. In .env, write ${{NAME}}.")
    elif field not in ("env_file", "test_database_url") and not _SERVICE_LINK.search(f"{name}={value}"):
        close = difflib.get_close_matches(field, Settings.model_fields, 1, 0.7)
        advice = f"Did you mean {PREFIX}{close[0].upper()}?" if close else "Remove it, or rename it."
        raise StartupError(f"{name} is not a setting. {advice}")
