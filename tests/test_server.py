"""LangGraph's own server, through its SDK. It fails any call that blocks its event loop.

A server is slow to start and polls for runs, so one test takes each through all the scenarios at once.
"""

import asyncio
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from langgraph_sdk.errors import APIStatusError, ConflictError, NotFoundError

from tests.support.dev_server import DevServer
from tests.support.graphs import echo, line, read, talk, thread


def say(content):
    return {"messages": [{"role": "user", "content": content}]}


def contents(values):
    return [message["content"] for message in values.get("messages", [])]


def echoed(*said):
    return [content for text in said for content in (text, f"re:{text}")]


class Conversation:
    """A thread on the server, and a saver of the test's own on the same database."""

    def __init__(self, server, client, saver, graph, thread_id=None):
        self.server, self.client, self.saver, self.graph = server, client, saver, graph
        self.id = thread_id or str(uuid.uuid4())

    async def run(self, **options):
        return contents(await self.client.runs.wait(self.id, self.graph, if_not_exists="create", **options))

    async def talk(self, *said, **options):
        for text in said:
            answer = await self.run(input=say(text), **options)
        return answer

    async def read(self, checkpoint=None):
        return contents((await self.client.threads.get_state(self.id, checkpoint))["values"])

    async def head(self):
        return (await self.client.threads.get_state(self.id))["checkpoint"]

    async def history(self):
        return [contents(state["values"]) for state in await self.client.threads.get_history(self.id, limit=1000)]

    async def start_waiting(self):
        """After one whole turn, start a run that waits in a tool. Returns its id, and the file that it waits for."""
        await self.talk("a")
        file = self.server.folder / self.id
        run = await self.client.runs.create(self.id, self.graph, input=say(f"wait {file}"))
        async with asyncio.timeout(60):
            while (await self.client.threads.get_state(self.id))["next"] != ["tools"]:
                await asyncio.sleep(0.1)
        return run["run_id"], file


async def runs_and_history(chat):
    for text, durability in zip("abcd", ["async", "sync", "exit", "async"], strict=True):
        answer = await chat.talk(text, durability=durability)
    said = echoed(*"abcd")
    assert answer == await chat.read() == said
    states = await chat.history()
    assert states == [said[: len(state)] for state in states]
    assert sorted(set(map(len, states))) == [0, 1, 2, 3, 4, 6, 7, 8]
    assert "messages" not in (await chat.saver.aget_tuple(thread(chat.id))).checkpoint["channel_values"]
    parts = chat.client.runs.stream(chat.id, chat.graph, input=say("e"), stream_mode="values")
    assert [contents(part.data) async for part in parts if part.event == "values"][-1] == echoed(*"abcde")


async def fork_and_edit(chat):
    await chat.talk("a")
    old = await chat.head()
    await chat.talk("b")
    head = await chat.head()
    assert await chat.talk("c", checkpoint=old) == await chat.read() == echoed("a", "c")
    await chat.client.threads.update_state(chat.id, say("edit"), as_node="model", checkpoint=old)
    assert await chat.read() == [*echoed("a"), "edit"]
    assert [await chat.read(old), await chat.read(head)] == [echoed("a"), echoed("a", "b")]


async def copy_and_delete(chat):
    await chat.talk("a", "b")
    states = await chat.history()
    copy_id = (await chat.client.threads.copy(chat.id))["thread_id"]
    copy = Conversation(chat.server, chat.client, chat.saver, chat.graph, copy_id)
    await chat.client.threads.delete(chat.id)
    with pytest.raises(NotFoundError):
        await chat.read()
    assert await chat.saver.aget_tuple(thread(chat.id)) is None
    assert await copy.history() == states
    assert await copy.talk("c") == await copy.read() == echoed(*"abc")


async def interrupt_and_resume(chat):
    assert await chat.talk("ask") == ["ask", ""]
    asked = await chat.head()
    assert await chat.run(command={"resume": "yes"}) == ["ask", "", *echoed("yes")]
    head = await chat.head()
    again = await chat.run(command={"resume": "yes", "update": say("more")}, checkpoint=asked)
    assert "more" in again and again == await chat.read()
    assert await chat.read(head) == ["ask", "", *echoed("yes")]


async def reject(chat):
    run_id, file = await chat.start_waiting()
    with pytest.raises(ConflictError):
        await chat.client.runs.create(chat.id, chat.graph, input=say("b"), multitask_strategy="reject")
    file.touch()
    await chat.client.runs.join(chat.id, run_id)
    assert await chat.read() == [*echoed("a"), f"wait {file}", "", *echoed("waited")]


async def enqueue(chat):
    _, file = await chat.start_waiting()
    second = await chat.client.runs.create(chat.id, chat.graph, input=say("b"), multitask_strategy="enqueue")
    file.touch()
    await chat.client.runs.join(chat.id, second["run_id"])
    assert await chat.read() == [*echoed("a"), f"wait {file}", "", *echoed("waited", "b")]


async def interrupt_a_run(chat):
    _, file = await chat.start_waiting()
    answer = await chat.talk("b", multitask_strategy="interrupt")
    assert answer == await chat.read()
    # Deep Agents adds a result for the tool call that was cut short.
    assert [text for text in answer if "cancelled" not in text] == [*echoed("a"), f"wait {file}", "", *echoed("b")]


async def rollback(chat):
    run_id, _ = await chat.start_waiting()
    assert await chat.talk("b", multitask_strategy="rollback") == await chat.read() == echoed("a", "b")
    assert [found async for found in chat.saver.alist(thread(chat.id), filter={"run_id": run_id})] == []


async def prune_beside_the_server(chat):
    await chat.talk("a", "b")
    command = [Path(sys.executable).with_name("delta-savers"), "prune", "--config", chat.server.config, chat.id]
    await asyncio.to_thread(subprocess.run, [*command, "--yes"], check=True)
    assert await chat.history() == [echoed("a", "b")]
    assert await chat.talk("c") == await chat.read() == echoed(*"abc")


async def files(chat):
    await chat.talk("write_file a", "write_file b")
    stored = (await chat.client.threads.get_state(chat.id))["values"]["files"]
    assert {path: file["content"] for path, file in stored.items()} == {"/a": "a", "/b": "b"}


async def the_example(chat):
    assert await chat.talk("a", "b") == await chat.read() == ["a", "Noted.", "b", "Noted."]


SCENARIOS = [
    *[runs_and_history, fork_and_edit, copy_and_delete, interrupt_and_resume],
    *[reject, enqueue, interrupt_a_run, rollback, prune_beside_the_server],
]


async def counters(client):
    return (await client.runs.wait((await client.threads.create())["thread_id"], "counters", input={}))["counters"]


async def test_a_server_in_delta_mode(shared):
    plays = [(scenario, graph) for scenario in SCENARIOS for graph in ("tools", "deep")]
    plays += [(files, "deep"), (the_example, "agent")]
    with DevServer(shared, "delta") as server:
        saver = shared.open(cache=None)
        async with server.client() as client:
            running = [scenario(Conversation(server, client, saver, graph)) for scenario, graph in plays]
            outcomes = await asyncio.gather(*running, return_exceptions=True)
            print(server.log())
            for (scenario, graph), error in zip(plays, outcomes, strict=True):
                if error:
                    error.add_note(f"in {scenario.__name__}, with the graph {graph!r}")
            if errors := [error for error in outcomes if error]:
                raise BaseExceptionGroup("Scenarios failed", errors)
            counted = await counters(client)
        assert counted["hits"] > counted["misses"] and counted["snapshot_frequency"] == 5
        assert saver.verify() == [] and "Blocking call" not in server.log()


async def test_a_server_in_full_mode_refuses_delta_threads_and_graphs(new_database):
    database = new_database("sqlite")
    with DevServer(database, "full") as server:
        async with server.client() as client:
            saver = database.open()
            old, new, full = (Conversation(server, client, saver, graph) for graph in ("plain", "tools", "plain"))
            said = talk(app := saver.attach(line(echo)), 1, old.id)
            await client.threads.create(thread_id=old.id, graph_id=old.graph)
            before = database.dump()
            with pytest.raises(Exception, match="CheckpointModeMismatchError"):
                await old.talk("b")
            for refused in (old.read(), old.history(), client.threads.update_state(old.id, say("b"), as_node="model")):
                with pytest.raises(APIStatusError):
                    await refused
            assert database.dump() == before and read(app, old.id) == said
            with pytest.raises(Exception, match="CheckpointModeMismatchError"):
                await new.talk("a")
            assert saver.get_tuple(thread(new.id)) is None
            assert await full.talk("a") == echoed("a")
            assert (await counters(client))["gate_refusals"] >= 5
            saver.convert(old.id, app)
            assert await old.talk("b") == [*said, *echoed("b")]
