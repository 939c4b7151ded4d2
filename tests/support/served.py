"""The graphs that the tests add to the example server. A user's message names the tool that the model calls."""

import asyncio
import os
from typing import TypedDict

from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from benchmarks.workloads import ScriptedModel
from delta_savers import with_delta


@tool
def ask() -> str:
    """Ask the user."""
    return interrupt("well?")


@tool
async def wait(file: str) -> str:
    """Wait until the file exists."""
    while not os.path.exists(file):
        await asyncio.sleep(0.02)
    return "waited"


def reply(messages):
    last = messages[-1]
    name, _, argument = last.text.partition(" ")
    calls = {"ask": {}, "wait": {"file": argument}, "write_file": {"file_path": f"/{argument}", "content": argument}}
    if last.type == "human" and name in calls:
        return AIMessage("", tool_calls=[{"name": name, "args": calls[name], "id": f"call-{len(messages)}"}])
    return AIMessage(f"re:{last.text}")


class Report(TypedDict, total=False):
    counters: dict


def report(state, config):
    saver = config["configurable"]["__pregel_checkpointer"]
    return {"counters": saver.stats() | saver.status()}


model = ScriptedModel(script=reply, profile={"max_input_tokens": 10**9})
plain = create_agent(model, [ask, wait])
tools = with_delta(plain)
deep = create_deep_agent(model, [ask, wait])
counters = StateGraph(Report).add_node(report).add_edge(START, "report").compile()
