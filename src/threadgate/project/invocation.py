"""What a graph is told: the verified identity, and whatever of the client's config is safe to pass on."""

import dataclasses
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from threadgate.auth.caller import Caller
from threadgate.auth.user import User as User
from threadgate.auth.user import user_of as user_of
from threadgate.encoding import dumps, with_secrets
from threadgate.errors import InvalidRequest, NotAllowed
from threadgate.fields import Limit, Name, RequestModel, describe, errors_of
from threadgate.langgraph_adapter.internals import CHECKPOINT_METADATA_KEYS
from threadgate.logs.private import PrivateValues

_SERVER_KEYS = frozenset(
    {
        *("tenant_id", "user_id", "session_id", "thread_id", "run_id", "request_id", "graph_id", "assistant_id"),
        *("approved_by", "approved", "state_version", "migrated"),
        *("checkpoint_id", "checkpoint_ns", "checkpoint_map"),
    }
)
# LangGraph copies these to a node's metadata, which is too late for a factory.
_METADATA_IDS = ("graph_id", "assistant_id", "thread_id", "run_id")
# Some clients take a URL in place of a model's name, and would send their key there.
_MODEL_NAME = re.compile(r"(?!.*//)\w[\w.:/@+-]*")


class ConfigRequest(RequestModel):
    """The keys of a RunnableConfig that a client may set."""

    configurable: dict[str, Any] = Field(default_factory=dict)
    metadata: dict[str, Any] | None = None
    tags: list[Name] | None = None
    run_name: Name | None = None
    recursion_limit: Limit | None = None
    max_concurrency: Limit | None = None


def client_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in values.items()
        if key not in _SERVER_KEYS and not key.startswith(("__", "langgraph_"))
    }


def checkpoint_labels(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a run's metadata that history can be filtered by."""
    scalars = {key: value for key, value in metadata.items() if isinstance(value, str | int | float)}
    return {key: value for key, value in client_keys(scalars).items() if key not in CHECKPOINT_METADATA_KEYS}


@dataclass(frozen=True, slots=True)
class Loan:
    """A version of someone else's assistant. A request stores its name and never its values, which stay theirs."""

    assistant_id: str
    # A client can make another assistant with the id of a deleted one.
    created_at: str
    version: int
    # A child thread gets its parent's values, and not the rest of its config.
    with_config: bool = True
    # None as it is stored, and so also if the assistant has been withdrawn.
    values: dict[str, Any] | None = None
    config: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None


def _omitting(keys: Container[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _without(lent: dict[str, Any] | None, merged: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in merged.items() if (key, value) not in (lent or {}).items()}


@dataclass(frozen=True, slots=True)
class GraphRequest:
    """Whom a graph works for, and with which config. A pause keeps this, so that its work goes on as it was asked."""

    graph_id: str
    assistant_id: str
    actor: User
    session_id: str | None = None
    # The assistant's and the client's `context` and `config.configurable`, and the rest of their `config`.
    values: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    interrupt_before: Any = None
    interrupt_after: Any = None
    # The run's own `metadata`, which the graph sees in its config.
    metadata: dict[str, Any] = field(default_factory=dict)
    # If the assistant has another person's private values: all the keys that the actor may send, but for `model`.
    open_keys: list[str] | None = None
    loan: Loan | None = None
    # The metadata of the assistant and the thread when the request was made. A change must not alter approved work.
    labels: dict[str, Any] = field(default_factory=dict)
    # The actor's configurable headers. They go over `values` in `configurable`, and are no part of the context.
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def blank(cls, caller: Caller, graph_id: str, assistant_id: str) -> Self:
        return cls(graph_id, assistant_id, user_of(caller), caller.session_id)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], graph_id: str, assistant_id: str) -> Self:
        """Keys that another release adds are passed over."""
        known: dict[str, Any] = {name: stored[name] for name in cls.__slots__ if name in stored}
        actor = User(**stored["actor"] | {"_fields": stored.get("actor_fields", {})})
        known.update(graph_id=graph_id, assistant_id=assistant_id, actor=actor)
        known["loan"] = stored.get("loan") and Loan(**stored["loan"])
        return cls(**known)

    @property
    def lacks_loan(self) -> bool:
        return self.loan is not None and self.loan.values is None

    def with_own(self, values: Mapping[str, Any], headers: Mapping[str, str], sender: Caller) -> Self:
        """Adds what the actor has sent. Any key, such as `base_url`, could send another person's secret elsewhere.

        A proxy may add headers, so closed ones are left out and not refused.
        """
        closed = self._closed(values, sender)
        if refused := closed - headers.keys():
            raise NotAllowed(
                f"You cannot send {min(refused)[:80]} to this assistant: its creator has not listed it under"
                " metadata.open_keys."
            )
        return dataclasses.replace(
            self,
            values=self.values | _omitting(closed, values),
            headers=_omitting(values, self.headers) | _omitting(self._closed(headers, sender), headers),
        )

    def _closed(self, sent: Mapping[str, Any], sender: Caller) -> set[str]:
        if self.open_keys is None:
            return set()
        return {key for key, value in client_keys(sent).items() if not self._is_open(key, value, sender)}

    def _is_open(self, key: str, value: Any, sender: Caller) -> bool:
        names_model = key == "model" and isinstance(value, str) and _MODEL_NAME.fullmatch(value)
        return bool(names_model) or key in (self.open_keys or ()) or key in sender.handler_keys

    def invocation(self, ids: dict[str, Any]) -> Invocation:
        options, labels = self.options(), self.all_labels()
        return Invocation(self.actor, ids, self.values, options, labels, self.public_metadata(), self.headers)

    def options(self) -> dict[str, Any]:
        """The config, in which the actor cannot replace what the assistant's creator has put under `metadata`."""
        lent = self._lent_metadata()
        return self.config | {"metadata": self.config.get("metadata", {}) | lent} if lent else self.config

    def public_metadata(self) -> dict[str, Any]:
        """What the graph gets of the run's own `metadata`."""
        lent = self._lent_metadata()
        return {key: value for key, value in self.metadata.items() if key not in lent} if lent else self.metadata

    def _lent_metadata(self) -> dict[str, Any]:
        return (self.loan and self.loan.config and self.loan.config.get("metadata")) or {}

    def all_labels(self) -> dict[str, Any]:
        return self.loan.metadata | self.labels if self.loan and self.loan.metadata else self.labels

    def private_values(self) -> PrivateValues | None:
        parts = self.values, self.headers, self.options(), self.actor.private_fields()
        return PrivateValues(*parts) if any(parts) else None

    def to_json(self) -> Any:
        if fields := self.actor.own_fields():
            return {name: getattr(self, name) for name in self.__slots__} | {"actor_fields": fields}
        return self

    def to_store(self) -> Self:
        """Returns this request without the values that it has borrowed."""
        if (loan := self.loan) is None:
            return self
        return dataclasses.replace(
            self,
            values=_without(loan.values, self.values),
            config=_without(loan.config, self.config),
            loan=dataclasses.replace(loan, values=None, config=None, metadata=None),
        )

    def encoded(self) -> bytes:
        return dumps(self.to_store().to_json())


@dataclass(slots=True)
class Invocation:
    """One use of a graph: by whom, on which thread, and with which of the client's values."""

    user: User
    ids: dict[str, Any]
    values: dict[str, Any] = field(default_factory=dict)
    # The rest of the config, and the metadata that goes under and over its own. GraphRequest explains them.
    options: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)

    def config(self) -> dict[str, Any]:
        metadata = client_keys(self.labels | with_secrets(self.options.get("metadata", {})) | self.metadata)
        metadata |= {key: self.ids[key] for key in _METADATA_IDS if key in self.ids}
        return self.options | {"configurable": self.configurable(), "metadata": metadata}

    def configurable(self) -> dict[str, Any]:
        return {
            **client_keys(with_secrets(self.values) | self.headers),
            **self.ids,
            "tenant_id": self.user.tenant_id,
            "user_id": self.user.identity,
            "langgraph_request_id": self.ids.get("request_id"),
            "langgraph_auth_user": self.user,
            "langgraph_auth_user_id": self.user.identity,
            "langgraph_auth_permissions": self.user.permissions,
        }

    def context(self, schema: Any) -> Any:
        """`runtime.context`. A field that is named like an id gets the verified one."""
        verified = self.ids | {"tenant_id": self.user.tenant_id, "user_id": self.user.identity}
        given = client_keys(with_secrets(self.values))
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            names = set(schema.model_fields)
            aliases = {name: info.alias for name, info in schema.model_fields.items() if info.alias}
            values = given | {aliases.get(name, name): verified[name] for name in names & verified.keys()}
        elif isinstance(schema, type) and dataclasses.is_dataclass(schema):
            names = {one.name for one in dataclasses.fields(schema) if one.init}
            values = {name: value for name, value in (given | verified).items() if name in names}
        else:
            # A graph may unpack a dict, so it has only the ids that its TypedDict or the client names.
            names = {*getattr(schema, "__required_keys__", ()), *getattr(schema, "__optional_keys__", ()), *self.values}
            return (given | {name: value for name, value in verified.items() if name in names}) or None
        try:
            return _built(schema, values)
        except (TypeError, ValueError) as error:
            if not given:
                return None  # as in LangGraph itself, when no context is passed
            reason = describe(errors_of(error)) if isinstance(error, ValidationError) else "a required field is missing"
            # A validator may quote a value, which can be a shared assistant's, and all readers see a run's error.
            reason = PrivateValues(client_keys(self.values)).removed_from(reason)
            raise InvalidRequest(f"context does not fit the graph's {schema.__name__}: {reason}.") from error


def _built(schema: Any, values: dict[str, Any]) -> Any:
    """`configurable` also holds keys that are not for the context, and a model may forbid extra ones."""
    try:
        return schema(**values)
    except ValidationError as error:
        extra = {one["loc"][0] for one in error.errors() if one["type"] == "extra_forbidden" and len(one["loc"]) == 1}
        if not extra:
            raise
    return schema(**{key: value for key, value in values.items() if key not in extra})
