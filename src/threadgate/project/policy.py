"""threadgate.toml: who may use and approve what, and how much."""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from threadgate.auth.caller import THREAD_PERMISSIONS, Caller, Permission
from threadgate.errors import GraphNotAllowed, StartupError
from threadgate.fields import describe

FILE_NAME = "threadgate.toml"
Count = Annotated[int, Field(ge=0, lt=2**62, strict=True)]
Amount = Annotated[float, Field(gt=0, strict=True)]  # inf is "no limit"
People = Annotated[int, Field(ge=1, le=100, strict=True)]
_OURS = frozenset(Permission)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class RetentionPolicy(_Section):
    idle_days: Amount | None = None
    closed_days: Amount | None = None
    strategy: Literal["delete", "keep_latest"] = "delete"

    @model_validator(mode="after")
    def _strategy_has_its_rule(self) -> Self:
        if "strategy" in self.model_fields_set and self.idle_days is None:
            raise ValueError("strategy says what happens after idle_days, so set that in the same table")
        return self


class RetentionWithBudget(RetentionPolicy):
    budget_megabytes: Amount | None = None


class StateMigration(_Section):
    """The step up to one `state_version`: keys are renamed, then `function` is called, then keys are dropped."""

    rename: dict[str, str] = {}
    function: str | None = None
    drop: frozenset[str] = frozenset()


class ApprovalRule(_Section):
    """A request whose `field` is over `above`, or is missing or not a number, takes this many people."""

    field: Annotated[str, Field(min_length=1)]
    above: Annotated[float, Field(strict=True, allow_inf_nan=False)]
    approvals_required: People


class GraphPolicy(_Section):
    """One `[graphs.NAME]` table. A key on who decides, or how many, must also be named in approvals/quorum.py."""

    retention: RetentionPolicy = RetentionPolicy()
    reviewers: Annotated[frozenset[str], Field(min_length=1)] = frozenset()
    approvals_required: People = 1
    approval_rules: tuple[ApprovalRule, ...] = ()
    questions: frozenset[str] = frozenset()
    # Keys of config or context, headers and user fields that a requester may renew inside approved work.
    credentials: frozenset[str] = frozenset()
    roles: frozenset[str] | None = None
    tenants: frozenset[str] | None = None
    approval_expiry_seconds: Annotated[float, Field(gt=0, le=10**9)] | None = None
    approval_webhook: str | None = None
    repeat_approved_work: bool = False
    state_version: Annotated[int, Field(ge=1, lt=2**31, strict=True)] = 1
    migrations: dict[int, StateMigration] = {}

    @property
    def has_reviewers(self) -> bool:
        """Whether only reviewers decide. Otherwise the owner does, or someone with a grant."""
        return bool(self.reviewers)

    def is_reviewer(self, caller: Caller) -> bool:
        """Whether the caller may see and decide the graph's pending approvals without a grant to their threads."""
        return not self.reviewers.isdisjoint(caller.roles)


# The keys of Limits, which the SQL function `exceeded_quota` reads.
Quota = Literal[
    "runs_per_minute",
    "concurrent_runs",
    "tokens_per_day",
    "tenant_runs_per_minute",
    "tenant_concurrent_runs",
    "tenant_tokens_per_day",
]


class Limits(_Section):
    runs_per_minute: Count | None = None
    concurrent_runs: Count | None = None
    tokens_per_day: Count | None = None
    tenant_runs_per_minute: Count | None = None
    tenant_concurrent_runs: Count | None = None
    tenant_tokens_per_day: Count | None = None


class TenantPolicy(_Section):
    retention: RetentionWithBudget = RetentionWithBudget()
    limits: Limits = Limits()


class MemoryPolicy(_Section):
    # First labels of the store namespaces that all users of a tenant share.
    shared: frozenset[str] = frozenset()


_UNRESTRICTED = GraphPolicy()
_QUOTAS: tuple[Quota, ...] = get_args(Quota)


class Policy(_Section):
    default_permissions: frozenset[Permission] = frozenset()
    roles: dict[str, frozenset[Permission]] = {}
    graphs: dict[str, GraphPolicy] = {}
    limits: Limits = Limits()
    tenants: dict[str, TenantPolicy] = {}
    memory: MemoryPolicy = MemoryPolicy()
    retention: RetentionWithBudget = RetentionWithBudget()

    def graph(self, graph_id: str | None) -> GraphPolicy:
        return self.graphs.get(graph_id or "", _UNRESTRICTED)

    def permissions_of(
        self, scopes: frozenset[str], client_scopes: frozenset[str], roles: frozenset[str]
    ) -> frozenset[str]:
        """The user's `scopes` and `roles` grant permissions. What their client asked for can only take some away."""
        granted = scopes.union(*(self.roles[role] for role in roles if role in self.roles))
        # A token that names any permission of ours was narrowed on purpose.
        if scopes.isdisjoint(_OURS):
            granted |= self.default_permissions
        return granted if client_scopes.isdisjoint(_OURS) else granted - (_OURS - client_scopes)

    def permissions_of_project_user(self, scopes: frozenset[str], roles: frozenset[str]) -> frozenset[str]:
        """For a user from `auth`. A project that says nothing of our permissions leaves all limits to its handlers."""
        granted = self.permissions_of(scopes, frozenset(), roles)
        unmentioned = granted.isdisjoint(_OURS) and roles.isdisjoint(self.roles)
        return granted | THREAD_PERMISSIONS if unmentioned else granted

    def may_use(self, caller: Caller, graph_id: str) -> bool:
        rules = self.graph(graph_id)
        return (rules.tenants is None or caller.tenant_id in rules.tenants) and (
            rules.roles is None or not rules.roles.isdisjoint(caller.roles)
        )

    def require_use(self, caller: Caller, graph_id: str) -> None:
        if not self.may_use(caller, graph_id):
            raise GraphNotAllowed(f"Policy does not let your role or tenant use the graph {graph_id}.")

    def reviewed_by(self, caller: Caller) -> list[str]:
        """The graphs of which this caller is a reviewer."""
        return [name for name, rules in self.graphs.items() if rules.is_reviewer(caller)]

    def limits_of(self, tenant_id: str) -> dict[Quota, int]:
        limits = vars(self.limits)
        if tenant := self.tenants.get(tenant_id):
            limits = limits | tenant.limits.model_dump(exclude_none=True)
        return {name: limits[name] for name in _QUOTAS if limits[name] is not None}


def load_policy(folder: Path, graph_ids: Collection[str]) -> Policy:
    file = folder / FILE_NAME
    if not file.exists() and not file.is_symlink():
        return Policy()
    try:
        policy = Policy.model_validate(tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        raise StartupError(f"{file}: {describe(error.errors())}") from None
    except UnicodeError:
        raise StartupError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, OSError) as error:
        raise StartupError(f"{file}: {error}") from None
    if unknown := policy.graphs.keys() - set(graph_ids):
        raise StartupError(f"{file}: there is no graph named {min(unknown)}. There are: {', '.join(graph_ids)}.")
    return policy
