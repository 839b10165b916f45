"""What clients of the thread-scoped protocol send."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, StrictInt, StringConstraints

from threadgate.fields import Name, RequestModel

SafeInteger = Annotated[StrictInt, Field(ge=0, lt=2**53)]
Channel = Annotated[
    str,
    StringConstraints(
        max_length=256, pattern="^(values|updates|messages|tools|lifecycle|input|checkpoints|tasks|custom(:.+)?)$"
    ),
]


class Command(RequestModel):
    id: SafeInteger
    method: Name
    params: dict[str, Any] = Field(default_factory=dict)


class CommandResult(BaseModel):
    type: Literal["success", "error"]
    id: int
    result: dict[str, Any] | None = None
    meta: dict[str, Any] | None = None
    error: str | None = None
    message: str | None = None


class RunOptions(RequestModel):
    """Options of a run. They are passed on to a RunRequest, which checks them."""

    config: Any = None
    context: Any = None
    metadata: Any = None
    multitask_strategy: Any = Field(None, validation_alias=AliasChoices("multitask_strategy", "multitaskStrategy"))


class RunStart(RunOptions):
    assistant_id: Name
    input: Any = None


class Answer(BaseModel):
    interrupt_id: Annotated[str, StringConstraints(max_length=256)]
    response: Any


class InputRespond(RunOptions):
    responses: Annotated[list[Answer], Field(min_length=1)]
    update: Any = None
    goto: Any = None


class Subscription(RequestModel):
    channels: Annotated[list[Channel], Field(min_length=1, max_length=100)]
    namespaces: Annotated[list[Annotated[list[Name], Field(max_length=100)]], Field(max_length=1000)] | None = None
    depth: SafeInteger | None = None
    since: SafeInteger | None = None

    def wants(self, channel: str, namespace: tuple[str, ...]) -> bool:
        if channel not in self.channels and channel.partition(":")[0] not in self.channels:
            return False
        return not self.namespaces or any(self._is_under(prefix, namespace) for prefix in self.namespaces)

    def _is_under(self, prefix: list[str], namespace: tuple[str, ...]) -> bool:
        """Whether the namespace is at most `depth` below the prefix. A bare node name stands for all its tasks."""
        below = len(namespace) - len(prefix)
        if below < 0 or (self.depth is not None and below > self.depth):
            return False
        return all(wanted in (part, part.partition(":")[0]) for wanted, part in zip(prefix, namespace, strict=False))
