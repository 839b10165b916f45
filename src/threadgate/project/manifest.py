"""The user's langgraph.json, unchanged."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from threadgate.env_file import PREFIX, read_env_file
from threadgate.errors import StartupError
from threadgate.fields import Name, Text, describe
from threadgate.logs import log

# Skipping one of these would drop a protection that the project counts on.
_REFUSED = {
    "encryption": "Threadgate would store this data unencrypted. Encrypt the database's storage, then remove the key",
    "checkpointer.path": "Threadgate stores checkpoints with its own fenced saver. Remove the key",
    "checkpointer.serde.pickle_fallback": "loading a pickle can run any code. Remove the key",
    "store.path": "Threadgate scopes its own PostgreSQL store to each user. Remove the key",
}
_BUILD_KEYS = {
    *("$schema", "source", "python_version", "node_version", "api_version", "base_image", "image_distro"),
    *("dockerfile_lines", "pip_config_file", "pip_installer", "keep_pkg_tools", "_INTERNAL_docker_tag"),
}


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow")


class GraphEntry(_Section):
    path: str
    description: Text | None = None


class StoreSection(_Section):
    index: dict[str, Any] | None = None
    ttl: dict[str, Any] | None = None


class SerdeSection(_Section):
    allowed_msgpack_modules: list[list[str]] = []


class TtlSection(_Section):
    strategy: Literal["delete", "keep_latest"] = "delete"
    default_ttl: float | None = Field(default=None, gt=0)
    sweep_interval_minutes: float | None = Field(default=None, gt=0, le=10**7)


class CheckpointerSection(_Section):
    ttl: TtlSection = TtlSection()
    serde: SerdeSection = SerdeSection()


class CorsSection(_Section):
    allow_origins: list[str] = []
    allow_origin_regex: re.Pattern[str] | None = None
    allow_methods: list[str] = ["*"]
    allow_headers: list[str] = ["*"]
    allow_credentials: bool = False
    expose_headers: list[str] = []
    max_age: int = 600


class WebhookSection(_Section):
    headers: dict[str, str] = {}
    env_prefix: str = "LG_WEBHOOK_"


class HeaderPatterns(BaseModel):
    # A misspelt `excludes` would pass headers on.
    model_config = ConfigDict(extra="forbid")

    includes: list[str] = Field(default=[], validation_alias=AliasChoices("includes", "include"))
    excludes: list[str] = Field(default=[], validation_alias=AliasChoices("excludes", "exclude"))


class AuthSection(_Section):
    path: str | None = None
    # Studio's users are never let in, and the API reference always asks for a bearer token.
    disable_studio_auth: bool = True
    openapi: Any = None

    @model_validator(mode="after")
    def _names_its_file(self) -> Self:
        if self.path is None and self.model_extra:
            raise ValueError(f"has {min(self.model_extra)} but no path")
        return self


class HttpSection(_Section):
    app: str | None = None
    configurable_headers: HeaderPatterns = HeaderPatterns()
    cors: CorsSection = CorsSection()
    mount_prefix: str = ""
    # A project's own routes always need a token, so this changes nothing.
    enable_custom_route_auth: bool = True
    disable_webhooks: bool = False
    disable_ui: bool = False
    disable_assistants: bool = False
    disable_threads: bool = False
    disable_runs: bool = False
    disable_store: bool = False
    disable_meta: bool = False


class Manifest(_Section):
    folder: Path
    graphs: dict[Name, GraphEntry] = Field(min_length=1)
    dependencies: list[str] = []
    env: str | dict[str, str] = {}
    auth: AuthSection = AuthSection()
    store: StoreSection = StoreSection()
    checkpointer: CheckpointerSection = CheckpointerSection()
    http: HttpSection = HttpSection()
    webhooks: WebhookSection = WebhookSection()

    @field_validator("graphs", mode="before")
    @classmethod
    def _paths_are_entries(cls, graphs: Any) -> Any:
        if not isinstance(graphs, dict):
            return graphs
        return {name: {"path": entry} if isinstance(entry, str) else entry for name, entry in graphs.items()}

    def source_folders(self) -> list[Path]:
        local = [(self.folder / one).resolve() for one in self.dependencies if one.startswith((".", "/"))]
        candidates = [root for folder in (*local, self.folder) for root in (folder, folder / "src")]
        return [folder for folder in dict.fromkeys(candidates) if folder.is_dir()]

    def prepare_process(self) -> None:
        """Make the project's modules importable and its variables visible. The real environment wins."""
        sys.path[:0] = [str(folder) for folder in self.source_folders() if str(folder) not in sys.path]
        variables: dict[str, Any] = self.env if isinstance(self.env, dict) else self._read_env_file(self.env)
        _refuse_unread_settings(variables)
        for name, value in variables.items():
            if value is not None:
                os.environ.setdefault(name, value)

    def _read_env_file(self, name: str) -> dict[str, str]:
        file = self.folder / name
        if not file.is_file():
            log.warning("env_file_missing", file=str(file))  # usual in production, where the platform sets variables
        return read_env_file(file)


def _refuse_unread_settings(variables: dict[str, Any]) -> None:
    """Settings are read before a project's variables are, so one that only the project has would be ignored."""
    if f"{PREFIX}ENV_FILE" in os.environ:
        return  # the operator has said where the settings are
    names = {name for name, value in variables.items() if name.startswith(PREFIX) and value} - os.environ.keys()
    if names and (unread := names - read_env_file(Path(".env")).keys()):
        raise StartupError(
            f"{min(unread)} is in the `env` of langgraph.json, where settings are not read. Move it to the"
            f" environment or to .env in the working directory, or name its file in {PREFIX}ENV_FILE."
        )


def load_manifest(file: Path) -> Manifest:
    try:
        document = json.loads(file.read_bytes(), object_pairs_hook=_without_nulls_or_repeats)
        if not isinstance(document, dict):
            raise StartupError(f"{file} must hold a JSON object.")
        for key, reason in _REFUSED.items():
            if _lookup(document, key):
                raise StartupError(f"{file} sets `{key}`, which cannot be honoured: {reason}.")
        manifest = Manifest.model_validate(document | {"folder": file.resolve().parent})
    except FileNotFoundError:
        raise StartupError(f"There is no {file}. Run this in your project's folder, or pass --config.") from None
    except ValidationError as error:
        raise StartupError(f"{file}: {describe(error.errors())}") from None
    except (ValueError, OSError) as error:
        raise StartupError(f"{file} cannot be read as JSON: {error}") from None
    sections = {"": manifest, "http.": manifest.http, "store.": manifest.store, "checkpointer.": manifest.checkpointer}
    sections["checkpointer.ttl."] = manifest.checkpointer.ttl
    for prefix, section in (sections | {"webhooks.": manifest.webhooks, "auth.": manifest.auth}).items():
        for key in (section.model_extra or {}).keys() - _BUILD_KEYS:
            log.warning("manifest_key_ignored", key=prefix + key, file=str(file))
    return manifest


def _without_nulls_or_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen = set()
    for key, _ in pairs:
        if key in seen:
            raise ValueError(f"the key {key!r} appears twice")
        seen.add(key)
    return {key: value for key, value in pairs if value is not None}


def _lookup(document: Any, path: str) -> Any:
    for key in path.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document
