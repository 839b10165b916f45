"""Takes out what the errors of Pydantic, LangChain and LangGraph quote of a state, which is a user's conversation."""

import re
import traceback
from collections.abc import Iterator

from threadgate.logs.private import REDACTED

# Found in text and not by the error's class, because code often puts one error's message into another, or logs it.
_PYDANTIC_INPUT = re.compile(
    r"(?<=, input_value=).{0,200}?(?=, input_type=)|(?<=Input tag ').{0,2000}?(?=' found using )", re.DOTALL
)
# These errors' messages are the value that was refused, and then a link that ends in the code.
_QUOTING_CODE = re.compile(
    r"/errors/(MESSAGE_COERCION_FAILURE|OUTPUT_PARSING_FAILURE|INVALID_GRAPH_NODE_RETURN_VALUE)\s*$"
)
# What a traceback puts before each line of an exception group.
_GROUP_MARGIN = re.compile(r"^ +\| ", re.MULTILINE)


def without_quoted_input(text: str) -> str:
    return _PYDANTIC_INPUT.sub(REDACTED, text) if "input_value=" in text else text


def traceback_of(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    text = "".join(report.format())
    for message in sorted(_messages(report), key=len, reverse=True):
        if code := _QUOTING_CODE.search(message):
            text = text.replace(message, f"{code[1]} {REDACTED}")
            for margin in set(_GROUP_MARGIN.findall(text)):
                text = text.replace(message.replace("\n", f"\n{margin}"), f"{code[1]} {REDACTED}")
    return text


def _messages(report: traceback.TracebackException) -> Iterator[str]:
    waiting = [report]
    while waiting:
        one = waiting.pop()
        yield str(one)
        waiting += [other for other in (one.__cause__, one.__context__, *(one.exceptions or ())) if other]
