"""Tool calls that have no result. Model providers refuse a conversation that holds one."""

from collections import Counter
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage, convert_to_messages


def messages_of(values: Any) -> list[Any]:
    messages = values.get("messages") if isinstance(values, dict) else None
    return messages if isinstance(messages, list) else []


def open_tool_calls(messages: list[Any]) -> list[Any]:
    """Returns the tool calls that still lack a result, from the last message that is not itself a tool result."""
    answered = set()
    for message in reversed(messages):
        if not isinstance(message, ToolMessage):
            calls = message.tool_calls if isinstance(message, AIMessage) else []
            return [call for call in calls if call["id"] and call["id"] not in answered]
        answered.add(message.tool_call_id)
    return []


def last_calls_have_results(messages: list[Any]) -> bool:
    """Whether each call of the last message that has any is followed by a result. Ids may be empty or repeated."""
    results: Counter[str] = Counter()
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            results[message.tool_call_id] += 1
        elif isinstance(message, AIMessage) and message.tool_calls:
            return Counter(call["id"] or "" for call in message.tool_calls) <= results
    return False


def closing_results(stored: list[Any], finished: list[Any], reason: str) -> list[ToolMessage]:
    """Makes a result for each open call: the real one if its tool got as far as `finished`, else `reason`."""
    results = {message.tool_call_id: message for message in finished if isinstance(message, ToolMessage)}
    return [
        results.get(call["id"]) or ToolMessage(reason, tool_call_id=call["id"], name=call["name"], status="error")
        for call in open_tool_calls(stored)
    ]


def with_results_first(new_input: Any, results: list[ToolMessage]) -> Any:
    if not results or not isinstance(new_input, dict):
        return new_input
    given = new_input.get("messages", [])
    given = given if isinstance(given, list) else [given]
    # Some frontends close the calls themselves.
    closed = {message.tool_call_id for message in convert_to_messages(given) if isinstance(message, ToolMessage)}
    return new_input | {"messages": [result for result in results if result.tool_call_id not in closed] + given}
