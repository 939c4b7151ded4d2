"""Runs that overlap get full mode's answer, whoever reads it, and no saved state changes."""

import asyncio
import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, nullcontext

import pytest
from langchain_core.messages import AIMessage
from langchain_core.runnables import ensure_config
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt

from delta_savers import GatedSaver, InMemorySaver, ThreadConflictError
from tests.support.databases import internals
from tests.support.graphs import Paused, State, ask, contents, echo, history, line, long_text, read, say, talk, thread
from tests.support.servers import wait_until
from tests.support.wrappers import Rewriting, plain_walk

each_saving_durability = pytest.mark.parametrize("durability", ["async", "sync"])


@pytest.fixture
def workers(db, cache):
    """Two workers, and a reader that knows none of our rules: it replays every write of every ancestor."""

    def start(graph):
        one, two, cold = (db.open(cache=c, snapshot_frequency=50).attach(graph) for c in (cache, cache, None))
        return one, two, cold.copy({"checkpointer": plain_walk(cold.checkpointer)})

    return start


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def wait_for_head(app, expected):
    wait_until(lambda: read(app) == expected and app.get_state(thread()).next == ("n0",), "the checkpoint")


@each_saving_durability
def test_a_second_message_sent_before_the_first_is_answered(workers, background, durability):
    one, two, cold = workers(line(paused := Paused()))
    first = background(one.invoke, say("slow"), thread(), durability=durability)
    paused.wait()
    wait_for_head(cold, ["slow"])
    two.invoke(say("u2"), thread(), durability=durability)
    head = two.get_state(thread()).config
    paused.release.set()
    assert contents(first.result()) == ["slow", "re:slow"] == read(cold)
    assert [read(app, head) for app in (one, two, cold)] == [["slow", "u2", "re:u2"]] * 3


@each_saving_durability
def test_an_open_interrupt_resumed_after_the_thread_moved_on(workers, durability):
    one, two, cold = workers(line(ask))
    one.invoke(say("ask"), thread(), durability=durability)
    asked = one.get_state(thread()).config
    one.invoke(say("u2"), thread(), durability=durability)
    head = one.get_state(thread()).config
    assert contents(two.invoke(Command(resume="late"), asked, durability=durability)) == ["ask", "late"] == read(cold)
    assert [read(app, head) for app in (one, two, cold)] == [["ask", "u2", "re:u2"]] * 3


def test_an_update_at_an_answered_interrupt(workers, via):
    one, two, cold = workers(line(ask))
    one.invoke(say("ask"), thread())
    asked = one.get_state(thread()).config
    one.invoke(Command(resume="yes"), thread())
    head = one.get_state(thread()).config
    assert contents(via(two).invoke(Command(resume="no", update=say("x")), asked)) == ["ask", "x", "re:x"] == read(cold)
    assert [read(app, head) for app in (one, two, cold)] == [["ask", "yes"]] * 3
    parents = [found.parent_config for found in one.checkpointer.list(thread(), limit=2)]
    assert parents == [asked] * 2 and len(history(one)) == next(one.checkpointer.threads()).checkpoints == 4


@pytest.mark.parametrize("as_node", ["n0", START])
def test_an_update_takes_the_step_of_a_node_that_is_running(workers, background, as_node):
    one, two, cold = workers(line(paused := Paused()))
    running = background(one.invoke, say("slow"), thread(), durability="sync")
    paused.wait()
    updated = two.update_state(thread(), say("update"), as_node=as_node)
    paused.release.set()
    assert contents(running.result()) == ["slow", "re:slow"] == read(cold)
    assert read(cold, updated) == ["slow", "update"] and history(one) == history(two) == history(cold)


def overlap_exit_runs(apps, paused, background):
    """Four runs start from one checkpoint. Returns their futures."""
    runs = [background(app.invoke, say(f"slow{n}"), thread(), durability="exit") for n, app in enumerate(apps)]
    for _ in runs:
        paused.wait()
    paused.release.set()
    return runs


def assert_each_has_its_own_answer(runs, said, *readers):
    expected = [[*said, f"slow{n}", f"re:slow{n}"] for n in range(4)]
    assert [contents(run.result()) for run in runs] == expected
    for reader in readers:
        assert sorted(map(contents, list(history(reader).values())[:4])) == expected


def test_overlapping_exit_runs_each_keep_their_own_messages(workers, background):
    one, two, cold = workers(line(paused := Paused()))
    said = talk(one, 1)
    assert_each_has_its_own_answer(overlap_exit_runs([one, two] * 2, paused, background), said, one, two, cold)


@pytest.mark.parametrize("operation", ["prune", "prune to 4", "convert", "repack", "copy", "delete a run"])
def test_operations_keep_overlapping_runs_apart(db, background, operation):
    saver = db.open(snapshot_frequency=50)
    app = saver.attach(line(paused := Paused()))
    talk(app, 1, words=long_text)
    tagged = [app.with_config(metadata={"run_id": str(n)}) for n in range(4)]
    assert len([run.result() for run in overlap_exit_runs(tagged, paused, background)]) == 4
    before, name = history(app), "copy" if operation == "copy" else "t"
    left, count = {
        "prune": lambda: (1, 7 - saver.prune(["t"])),
        "prune to 4": lambda: (4, 7 - saver.prune(["t"], keep_last=4)),
        "convert": lambda: (7, saver.convert("t", app)),
        "repack": lambda: (7, saver.repack("t", not db.compact)),
        "copy": lambda: (7, saver.copy_thread("t", "copy") or 7),
        "delete a run": lambda: (4, saver.delete_for_runs(["0", "1", "2"]) or 4),
    }[operation]()
    after = history(app.copy({"checkpointer": plain_walk(db.open(cache=None))}), name)
    assert len(after) == left == count == next(saver.threads()).checkpoints and after.items() <= before.items()
    assert after == history(app, name) and saver.verify() == []
    hidden = len(internals(saver).query(lambda tx: tx.parents(name))) - left
    assert hidden <= {"prune": 1, "convert": 0, "delete a run": 1}.get(operation, 4)


WRAPPERS = {
    "forwards": lambda config: config,
    "adds metadata": lambda config: {**config, "metadata": {**config.get("metadata", {}), "tenant": "a"}},
    "copies each section": lambda config: {name: copy.copy(section) for name, section in config.items()},
    "completes the config": ensure_config,
}


@pytest.mark.parametrize("change", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapper_that_copies_the_config_keeps_runs_apart(db, background, change):
    saver = db.open(snapshot_frequency=50)
    cold = saver.attach(line(paused := Paused()))
    app = cold.copy({"checkpointer": Rewriting(saver, change)})
    said = talk(app, 1)
    assert_each_has_its_own_answer(overlap_exit_runs([app] * 4, paused, background), said, app, cold)
    app.update_state(thread(), say("edit"))
    assert read(app)[-1] == "edit" and read(app) == read(cold)


def test_a_wrapper_that_hides_which_run_calls_is_refused_rather_than_mixed(db, background):
    def bare(config):
        return {"configurable": {k: v for k, v in config["configurable"].items() if not k.startswith("__")}}

    saver = db.open(snapshot_frequency=50)
    cold = saver.attach(line(paused := Paused()))
    app = cold.copy({"checkpointer": Rewriting(saver, bare)})
    said = talk(app, 1)
    runs = overlap_exit_runs([app] * 4, paused, background)
    finished = [contents(run.result()) for run in runs if not isinstance(run.exception(), ThreadConflictError)]
    assert len(finished) < 4
    assert sorted(state for state in map(contents, history(cold).values()) if len(state) > len(said)) == finished


def test_no_number_of_other_runs_makes_the_saver_forget_one(background):
    saver = InMemorySaver(mode="delta", snapshot_frequency=50)
    app = saver.attach(line(paused := Paused()))
    said, others, put_writes = talk(app, 1), [], saver.put_writes

    def after_a_crowd(config, *args, task_path=""):
        put_writes(config, *args)
        runtime = config["configurable"]["__pregel_runtime"]
        for _ in range(10_000 - len(others)):
            others.append(other := runtime.override(stream_writer=lambda _: None))
            saver.get_tuple({**config, "metadata": {}, **thread("other", __pregel_runtime=other)})

    saver.put_writes = after_a_crowd
    assert_each_has_its_own_answer(overlap_exit_runs([app] * 4, paused, background), said, app)


async def test_a_stream_that_is_left_early_does_not_fail_the_next_request(db):
    async def converse(app):
        await app.ainvoke(say("first"), thread())
        stream = app.astream(say("left"), thread(), durability="exit", stream_mode="updates")
        async with aclosing(stream):
            await anext(stream)
            answer = await app.ainvoke(say("next"), thread(), durability="exit")
        return contents(answer), sorted([contents(s.values) async for s in app.aget_state_history(thread())])

    graph = line(echo, echo)
    expected = await converse(graph.copy({"checkpointer": OfficialMemory()}))
    assert await converse(db.open(snapshot_frequency=50).attach(graph)) == expected


@pytest.mark.parametrize("durability", ["async", "sync", "exit"])
async def test_a_cancelled_run_is_replaced_at_once(db, durability):
    app = db.open(snapshot_frequency=50).attach(line(echo, echo))
    cold = app.copy({"checkpointer": plain_walk(db.open(cache=None))})
    for number in range(12):
        doomed = asyncio.create_task(app.ainvoke(say(f"cancelled {number}"), thread(), durability=durability))
        await asyncio.sleep(number / 2000)
        doomed.cancel()
        answer = contents(await app.ainvoke(say(str(number)), thread(), durability=durability))
        await asyncio.gather(doomed, return_exceptions=True)
        assert answer in [contents(s.values) async for s in cold.aget_state_history(thread(), limit=6)]
    assert history(app) == history(cold)


@pytest.mark.parametrize("durability", ["async", "sync", "exit"])
def test_a_thread_with_no_overlap_has_no_hidden_row(db, durability):
    saver = db.open(snapshot_frequency=7)
    app = saver.attach(line(line(ask)))
    talk(app, 3, durability=durability)
    old = app.get_state(thread()).config
    app.invoke(say("ask"), thread(), durability=durability)
    app.invoke(Command(resume="yes", update=say("ask")), thread(), durability=durability)
    app.update_state(thread(), say("edit"))
    app.update_state(thread(), None, as_node="__copy__")
    app.update_state(old, say("edit of the past"))
    app.invoke(say("fork"), old, durability=durability)
    app.invoke(None, old, durability=durability)
    assert len(internals(saver).query(lambda tx: tx.parents("t"))) == len(list(saver.list(thread())))


@pytest.mark.parametrize("cache", [None, "memory"])
def test_around_another_saver_a_late_answer_stays_on_its_own_branch(background, cache):
    def node(state):
        return ask(state) if state["messages"][-1].content == "ask" else paused(state)

    paused = Paused()
    app = GatedSaver(OfficialMemory(), mode="delta", snapshot_frequency=50, cache=cache).attach(line(node))
    first = background(app.invoke, say("slow"), thread(), durability="sync")
    paused.wait()
    app.invoke(say("ask"), thread())
    asked = app.get_state(thread()).config
    app.invoke(say("u3"), thread())
    head = app.get_state(thread()).config
    paused.release.set()
    assert contents(first.result()) == ["slow", "re:slow"]
    assert contents(app.invoke(Command(resume="late"), asked)) == ["slow", "ask", "late"] == read(app)
    assert read(app, head) == ["slow", "ask", "u3", "re:u3"]


def test_a_replayed_task_that_writes_something_else_loses_nothing(workers):
    outputs = iter([{"topic": "rejected"}, {"messages": [AIMessage("approved")]}, {"topic": 1, **say("third")}])
    one, two, cold = workers(line(lambda _: interrupt("well?") and next(outputs)))
    one.invoke(say("ask"), thread())
    asked, heads = one.get_state(thread()).config, []
    for app in (one, two, one):
        app.invoke(Command(resume="go"), asked)
        heads.append(app.get_state(thread()).config)
    for app in (one, two, cold):
        assert [read(app, head) for head in heads] == [["ask"], ["ask", "approved"], ["ask", "third"]]


def test_parallel_tasks_of_one_run_are_not_rivals(workers):
    together = threading.Barrier(4)

    def worker(number):
        together.wait(60)
        return say(str(number))

    builder = StateGraph(State).add_node(worker)
    one, _, cold = workers(
        builder.add_conditional_edges(START, lambda _: [Send("worker", n) for n in range(4)]).compile()
    )
    for _ in range(10):
        one.invoke(say("go"), thread())
    assert read(cold) == ["go", "0", "1", "2", "3"] * 10


def test_a_failed_run_can_be_retried(workers):
    failures = iter([ConnectionError(), KeyError()])

    def flaky(state):
        for failure in failures:
            raise failure
        return echo(state)

    builder = StateGraph(State).add_node(flaky, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    one, two, cold = workers(builder.add_edge(START, "flaky").compile())
    with pytest.raises(KeyError):
        one.invoke(say("a"), thread())
    assert contents(two.invoke(None, thread())) == ["a", "re:a"] == read(cold)


def test_a_direct_write_cannot_change_a_saved_state(db):
    saver = db.open()
    app = saver.attach(line(echo))
    said, parent = talk(app, 1), saver.get_tuple(thread()).parent_config
    ((task_id, channel, value),) = saver.get_tuple(parent).pending_writes
    saver.put_writes(parent, [(channel, value)], task_id)
    for task in (task_id, "another"):
        with pytest.raises(ThreadConflictError) if task == task_id else nullcontext():
            saver.put_writes(parent, [(channel, [AIMessage("forged")])], task)
    assert read(db.open().attach(line(echo))) == said


def test_overlapping_runs_on_a_server_with_a_stricter_isolation_level(new_database, background):
    postgres = new_database("postgres")
    postgres.address = (
        postgres.address.replace("options=", "options='-cdefault_transaction_isolation=serializable ") + "'"
    )
    test_overlapping_exit_runs_each_keep_their_own_messages(
        lambda graph: [postgres.open().attach(graph) for _ in range(3)], background
    )


@pytest.mark.parametrize("durability", ["async", "sync", "exit"])
def test_a_thread_that_begins_with_a_command_reads_as_in_full_mode(db, durability):
    for mode in ("full", "delta"):
        app = db.open(mode).attach(line(echo), ("messages", "notes"))
        app.invoke(Command(update={**say("hi"), "notes": ["note"]}), thread(mode), durability=durability)
    saver = db.open()
    app = saver.attach(line(echo), ("messages", "notes"))
    full, delta = ([v for v in history(app, mode).values() if v["messages"]] for mode in ("full", "delta"))
    assert delta == full and saver.verify() == []
    saver.prune(["delta"])
    assert list(history(app, "delta").values()) == full[:1]
    assert len(internals(db.open()).query(lambda tx: tx.parents("delta"))) == 2
