"""The agents that the benchmarks, the demo and the tests run. Only the chat model is scripted."""

import base64
import hashlib
import operator
import re
import sysconfig
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.graph.message import _messages_delta_reducer
from langgraph.types import Send
from pydantic import BaseModel


@cache
def _corpus(kind):
    """Python's reference manual, or its standard library's source, with runs of spaces squeezed out."""
    if kind == "prose":
        texts = dict.fromkeys(topics.values())
    else:
        root = Path(sysconfig.get_path("stdlib"))
        skipped = {"encodings", "pydoc_data", "site-packages", "test"}
        folders = [root, *(d for d in sorted(root.iterdir()) if d.name not in skipped and d.is_dir())]
        texts = (file.read_text("latin-1") for folder in folders for file in sorted(folder.glob("*.py")))
    return " ".join(re.sub(r"[ \t]+", " ", text.encode("ascii", "ignore").decode()) for text in texts)


def text(kind, start, length):
    corpus = _corpus(kind)
    start %= len(corpus) - length
    return corpus[start : start + length]


def question(turn):
    return HumanMessage(f"{turn}: {text('prose', turn * 800, 250)}", id=f"question-{turn}")


def turn_of(messages):
    return next(int(m.id.rpartition("-")[2]) for m in reversed(messages) if m.type == "human")


def _call(turn, number, name, **args):
    return {"name": name, "args": args, "id": f"call-{turn}-{number}"}


def chat_reply(messages, size=2048):
    """A turn is a question, a tool call, a 2 KB tool result and an answer: about 2.8 KB of text."""
    turn = turn_of(messages)
    if messages[-1].type == "human":
        call = _call(turn, 0, "search", query=text("prose", turn * 800 + 250, 50), start=turn * size, length=size)
        return AIMessage("", id=f"plan-{turn}", tool_calls=[call])
    return AIMessage(text("prose", turn * 800 + 300, 500), id=f"answer-{turn}")


def coding_reply(messages):
    """Two 8 KB file writes and a 5 KB search; every fifth turn, a 100 KB search too."""
    turn = turn_of(messages)
    if messages[-1].type != "human":
        return chat_reply(messages)
    start = turn * 21_000
    calls = [
        _call(turn, n, "write_file", file_path=f"/src/{turn}_{n}.py", content=text("code", start + n * 8000, 8000))
        for n in range(2)
    ]
    calls.append(_call(turn, 2, "search", query="usages", start=start + 16_000, length=5000))
    if turn % 5 == 4:
        calls.append(_call(turn, 3, "search", query="everything", start=4_200_000 + turn * 20_000, length=100_000))
    return AIMessage("", id=f"plan-{turn}", tool_calls=calls)


@tool
def search(query: str, start: int, length: int) -> str:
    """Search the code base."""
    return text("code", start, length)


def transcript(turns):
    """The messages of that many chat turns."""
    messages = []
    for turn in range(turns):
        messages += [asked := question(turn), plan := chat_reply([asked])]
        call = plan.tool_calls[0]
        messages.append(ToolMessage(search.func(**call["args"]), tool_call_id=call["id"], id=f"result-{call['id']}"))
        messages.append(chat_reply(messages[-3:]))
    return messages


class ScriptedModel(BaseChatModel):
    script: object = chat_reply

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=self.script(messages))])

    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        return self._generate(messages)


def _messages_channel(frequency):
    return DeltaChannel(_messages_delta_reducer, snapshot_frequency=frequency) if frequency else add_messages


def chat(frequency, size=2048, blocks=False, window=None, channel=None, model_seconds=0):
    """The chat loop as a plain graph. With a `frequency`, it uses LangGraph's own delta reducer."""
    state = TypedDict("State", {"messages": Annotated[list[AnyMessage], channel or _messages_channel(frequency)]})

    def tools(state):
        call = state["messages"][-1].tool_calls[0]
        content = search.func(**call["args"])
        if blocks:
            image = base64.b64encode(hashlib.shake_128(call["id"].encode()).digest(15_000)).decode()
            content = [{"type": "text", "text": content}, {"type": "image", "base64": image, "mime_type": "image/png"}]
        dropped = [RemoveMessage(message.id) for message in state["messages"][:-window]] if window else []
        return {"messages": [*dropped, ToolMessage(content, tool_call_id=call["id"], id=f"result-{call['id']}")]}

    def model(state):
        if model_seconds:
            time.sleep(model_seconds)
        return {"messages": [chat_reply(state["messages"], size)]}

    builder = StateGraph(state)
    builder.add_node("model", model)
    builder.add_node("tools", tools)
    builder.add_edge(START, "model")
    builder.add_conditional_edges("model", lambda state: "tools" if state["messages"][-1].tool_calls else END)
    builder.add_edge("tools", "model")
    return builder.compile()


def transcribed_chat(_):
    from langgraph.channels.transcript import TranscriptChannel

    return chat(None, channel=TranscriptChannel)


def agent(frequency):
    from langchain.agents import create_agent

    graph = create_agent(ScriptedModel(), [search])
    if frequency:
        graph.channels["messages"] = _messages_channel(frequency)
    return graph


def deep_agent(frequency):
    """Deep Agents declares its own delta channels, at a cadence of 50."""
    from deepagents import create_deep_agent

    return create_deep_agent(ScriptedModel(script=coding_reply, profile={"max_input_tokens": 10**9}), [search])


def _extend(state, writes):
    return [*state, *(item for write in writes for item in write)]


def _list_channel(frequency):
    return DeltaChannel(_extend, snapshot_frequency=frequency) if frequency else operator.add


class Finding(BaseModel):
    title: str
    body: str
    score: float


def research(frequency):
    """Pydantic state, and no messages."""

    class State(BaseModel):
        turn: int = 0
        findings: Annotated[list[Finding], _list_channel(frequency)] = []

    def find(state):
        body = text("prose", state.turn * 1500, 1500)
        return {"findings": [Finding(title=body[:40], body=body, score=state.turn / 7)]}

    return StateGraph(State).add_node(find).add_edge(START, "find").compile()


def fan_out(frequency):
    """Fifty parallel nodes."""
    builder = StateGraph(TypedDict("State", {"turn": int, "notes": Annotated[list[str], _list_channel(frequency)]}))
    for n in range(50):
        builder.add_node(f"n{n}", lambda state, n=n: {"notes": [text("prose", (state["turn"] * 50 + n) * 90, 90)]})
        builder.add_edge(START, f"n{n}")
    return builder.compile()


def sends(frequency):
    """Two thousand parallel tasks, each of which adds a note."""
    builder = StateGraph(TypedDict("State", {"turn": int, "notes": Annotated[list[str], _list_channel(frequency)]}))

    async def note(number):
        return {"notes": [text("prose", number * 90, 90)]}

    builder.add_node(note).add_conditional_edges(START, lambda _: [Send("note", n) for n in range(2000)])
    return builder.compile()


@dataclass(frozen=True)
class Workload:
    build: object
    has_messages: bool = True

    def input(self, turn):
        return {"messages": [question(turn)]} if self.has_messages else {"turn": turn}


WORKLOADS = {
    "chat": Workload(chat),
    "transcript": Workload(transcribed_chat),
    "slow_chat": Workload(lambda frequency: chat(frequency, model_seconds=0.05)),
    "create_agent": Workload(agent),
    "deep_agent": Workload(deep_agent),
    "big_messages": Workload(lambda frequency: chat(frequency, size=100_000)),
    "images": Workload(lambda frequency: chat(frequency, blocks=True)),
    "window": Workload(lambda frequency: chat(frequency, window=200)),
    "pydantic": Workload(research, has_messages=False),
    "fan_out": Workload(fan_out, has_messages=False),
    "sends": Workload(sends, has_messages=False),
}


def fingerprint(value):
    """A digest of a state, less the ids and times that differ from run to run."""

    def stable(item):
        if isinstance(item, BaseMessage):
            return [item.type, item.content, getattr(item, "tool_calls", None), getattr(item, "tool_call_id", None)]
        if isinstance(item, dict):
            return {key: stable(item[key]) for key in sorted(item) if not key.endswith("_at")}
        return list(map(stable, item)) if isinstance(item, list) else item

    return hashlib.sha256(repr(stable(value)).encode()).hexdigest()
