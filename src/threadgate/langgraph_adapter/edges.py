"""Changes to a StateGraph that has not been compiled yet, for which LangGraph has no public way."""

from collections.abc import Callable, Hashable
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import CONF, CONFIG_KEY_READ, CONFIG_KEY_SEND
from langgraph._internal._runnable import RunnableCallable
from langgraph.channels import BinaryOperatorAggregate
from langgraph.graph import StateGraph

from threadgate.langgraph_adapter.internals import ROOT_CHANNEL

Builder = StateGraph[Any, Any, Any, Any]
Reducer = Callable[[Any, Any], Any]


class ConditionalEdge:
    """What one call of `add_conditional_edges` has added."""

    def __init__(self, builder: Builder, source: str, key: str) -> None:
        self._branches, self._key = builder.branches[source], key

    @property
    def name(self) -> str | None:
        """The name of the function that chooses."""
        return self._branches[self._key].path.name

    @property
    def ends(self) -> dict[Hashable, str] | None:
        """The node that each choice leads to. None if the choices are themselves names of nodes."""
        return self._branches[self._key].ends

    def redirect(
        self, name: str, change: Callable[[Any, RunnableConfig], Any], ends: dict[Hashable, str] | None
    ) -> None:
        """From now on, the edge follows what `change` makes of its choice, and has this `name` and these `ends`."""
        branch = self._branches[self._key]

        def route(state: Any, config: RunnableConfig) -> Any:
            return change(branch.path.invoke(state, config), config)

        async def aroute(state: Any, config: RunnableConfig) -> Any:
            return change(await branch.path.ainvoke(state, config), config)

        path = RunnableCallable(route, aroute, name=name, trace=False)
        self._branches[self._key] = branch._replace(path=path, ends=ends)


def conditional_edges(builder: Builder, source: str) -> list[ConditionalEdge]:
    return [ConditionalEdge(builder, source, key) for key in builder.branches.get(source, {})]


def state_has_keys(builder: Builder) -> bool:
    return ROOT_CHANNEL not in builder.channels


def has_key(builder: Builder, key: str, *, reduced_by: Reducer | None = None) -> bool:
    """Whether the state has this key and, if one is given, this reducer for it."""
    channel = builder.channels.get(key)
    return channel is not None and (reduced_by is None or getattr(channel, "operator", None) is reduced_by)


def add_hidden_key(builder: Builder, key: str, kind: type, reducer: Reducer) -> None:
    """Add a key that checkpoints store, and that is in neither a node's input nor the graph's output."""
    builder.channels[key] = BinaryOperatorAggregate(kind, reducer)


def read_from_edge(config: RunnableConfig, key: str) -> Any:
    """The value that a key had when the step began. `config` is the one that an edge's function is given."""
    return config[CONF][CONFIG_KEY_READ](key)


def write_from_edge(config: RunnableConfig, key: str, value: Any) -> None:
    """Write to a key. The write is stored together with those of the edge's node."""
    config[CONF][CONFIG_KEY_SEND]([(key, value)])
