import asyncio
from typing import Annotated, TypedDict

from effects import line, record, wait_while_held
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, after_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langgraph.channels import DeltaChannel
from langgraph.graph import MessagesState

USAGE = {"input_tokens": 3, "output_tokens": 7, "total_tokens": 10}


class Model(BaseChatModel):
    """Like a real provider, it refuses a conversation with a tool call that has no result."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        calls = {call["id"] for message in messages for call in getattr(message, "tool_calls", ())}
        assert calls == {message.tool_call_id for message in messages if message.type == "tool"}
        last = messages[-1]
        if last.type == "human" and last.text.startswith("send "):
            wanted = [
                {"name": "send", "args": {"tag": tag}, "id": f"call-{len(messages)}-{tag}"}
                for tag in last.text.split()[1:]
            ]
            answer = AIMessage("", tool_calls=wanted, usage_metadata=USAGE)
        else:
            answer = AIMessage(f"I heard {last.text}", usage_metadata=USAGE)
        return ChatResult(generations=[ChatGeneration(message=answer)])


class StreamingModel(Model):
    async def _astream(self, messages, *args, **kwargs):
        for number in range(20):
            if number == 10:
                await wait_while_held(messages[-1].text)
            yield ChatGenerationChunk(message=AIMessageChunk(f"w{number} ", usage_metadata=None if number else USAGE))
            await asyncio.sleep(0)


async def reply(state):
    heard = [message.text for message in state["messages"] if message.type == "human"]
    return {"messages": [AIMessage(" | ".join(heard))]}


async def speak(state):
    return {"messages": [await StreamingModel().ainvoke(state["messages"])]}


async def send(tag: str) -> str:
    """Send something."""
    record(tag, "send")
    await wait_while_held(tag)
    if tag.startswith("broken"):
        raise RuntimeError("hunter2 is the tool's password")
    return f"sent\x00{tag}"


@after_model
def add_note(state, runtime):
    return {"messages": [HumanMessage("The budget is low.")]} if state["messages"][-1].tool_calls else None


def extend(items, batches):
    return [*items, *(item for batch in batches for item in batch)]


class Delta(TypedDict):
    items: Annotated[list[str], DeltaChannel(extend, snapshot_frequency=5)]


async def count(state):
    return {"items": [f"count:{len(state['items'])}"]}


chat = line(MessagesState, reply)
tokens = line(MessagesState, speak)
nested_chat = line(MessagesState, ("child", tokens))
delta = line(Delta, count)
agent = create_agent(Model(), [send])
reviewed_agent = create_agent(Model(), [send], middleware=[HumanInTheLoopMiddleware({"send": True})])
noting_agent = create_agent(Model(), [send], middleware=[add_note, HumanInTheLoopMiddleware({"send": True})])
per_call_agent = create_agent(
    Model(), [send], middleware=[HumanInTheLoopMiddleware({"send": True}, interrupt_mode="per_call")]
)
