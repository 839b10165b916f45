"""A node that shows a worker part of the state, and merges only its checked result."""

import copy
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from langchain_core.runnables import Runnable, RunnableLambda
from langgraph.errors import ParentCommand
from pydantic import BaseModel, ValidationError

from threadgate.langgraph_adapter.internals import get_overwrite


class InvalidResult(ValueError):
    """A scoped worker's result was refused, and nothing of it was merged."""


def scoped_worker(
    worker: Runnable[Any, Any] | Callable[..., Any], *, reads: Iterable[str], returns: type[BaseModel]
) -> Callable[..., Awaitable[dict[str, Any]]]:
    """`worker`, a compiled graph or a function, gets a dict with its own copy of the keys in `reads`.

    Its result must fit `returns`. The fields of that model which the result sets become the node's update.
    """
    if isinstance(reads, str):
        raise TypeError(f"reads is a list of state keys: write [{reads!r}].")
    if not (isinstance(returns, type) and issubclass(returns, BaseModel)):
        raise TypeError("returns must be a pydantic model.")
    keys = tuple(reads)
    runnable = worker if isinstance(worker, Runnable) else RunnableLambda(worker)

    async def scoped(state: Any) -> dict[str, Any]:
        values = _fields_of(state)
        try:
            # LangGraph finds a subgraph, and so its pauses, by looking at the variables that this function uses.
            result = await runnable.ainvoke(copy.deepcopy({key: values[key] for key in keys if key in values}))
        except ParentCommand:
            raise InvalidResult("A scoped worker cannot send a Command to its parent.") from None
        return _update_from(result, returns)

    scoped.__name__ = runnable.get_name()
    return scoped


def _fields_of(state: Any) -> Mapping[str, Any]:
    if isinstance(state, Mapping):
        return state
    return {name: getattr(state, name) for name in getattr(state, "__dataclass_fields__", None) or vars(state)}


def _update_from(result: Any, returns: type[BaseModel]) -> dict[str, Any]:
    if isinstance(result, BaseModel):
        # pydantic trusts an instance, though its fields may have been assigned since it was checked.
        result = {name: value for name, value in result if name in result.model_fields_set}
    if not isinstance(result, Mapping):
        raise InvalidResult(f"A scoped worker returns a dict or a model, not a {type(result).__name__}.")
    try:
        checked = returns.model_validate(result, by_name=True)
    except ValidationError as error:
        raise InvalidResult(f"The worker's result does not fit: {error}") from error
    update = {name: getattr(checked, name) for name in returns.model_fields if name in checked.model_fields_set}
    if any(get_overwrite(value)[0] for value in update.values()):
        raise InvalidResult("A scoped worker cannot bypass its parent's reducers with an Overwrite.")
    return update
