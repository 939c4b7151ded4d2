"""The cases in which the official savers' delta history changes after the fact."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt

from delta_savers import ThreadConflictError
from tests.support.graphs import Paused, State, ask, contents, echo, history, line, read, say, talk, thread
from tests.support.servers import wait_until

each_saving_durability = pytest.mark.parametrize("durability", ["async", "sync"])


@pytest.fixture
def workers(db, cache):
    """Two workers, and a third with no cache to read what is really stored."""
    return lambda graph: [db.open(cache=c, snapshot_frequency=50).attach(graph) for c in (cache, cache, None)]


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


def test_an_update_at_an_answered_interrupt_is_refused(workers, via):
    one, two, cold = workers(line(ask))
    one.invoke(say("ask"), thread())
    asked = one.get_state(thread()).config
    one.invoke(Command(resume="yes"), thread())
    before = history(cold)
    with pytest.raises(ThreadConflictError) as conflict:
        via(two).invoke(Command(resume="no", update=say("x")), asked)
    assert conflict.value.thread_id == "t"
    assert history(one) == history(two) == history(cold) == before


@pytest.mark.parametrize("as_node", ["n0", START])
def test_a_node_whose_step_was_taken_by_an_update_is_refused(workers, background, as_node):
    one, two, cold = workers(line(paused := Paused()))
    running = background(one.invoke, say("slow"), thread(), durability="sync")
    paused.wait()
    two.update_state(thread(), say("update"), as_node=as_node)
    before = history(cold)
    paused.release.set()
    with pytest.raises(ThreadConflictError):
        running.result()
    assert history(one) == history(cold) == before
    assert read(cold) == ["slow", "update"]


def test_of_overlapping_exit_runs_exactly_one_wins(workers, background):
    one, two, cold = workers(line(paused := Paused()))
    said = talk(one, 1)
    runs = [
        background(app.invoke, say(f"slow{n}"), thread(), durability="exit") for n, app in enumerate([one, two] * 2)
    ]
    for _ in runs:
        paused.wait()
    paused.release.set()
    (winner,) = [run.result() for run in runs if not isinstance(run.exception(), ThreadConflictError)]
    assert read(one) == read(two) == read(cold) == contents(winner)
    assert len(contents(winner)) == len(said) + 2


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
        with pytest.raises(ThreadConflictError):
            saver.put_writes(parent, [(channel, [AIMessage("forged")])], task)
    assert read(db.open().attach(line(echo))) == said


@pytest.mark.parametrize("mode", ["full", "delta"])
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_run_cannot_bring_back_part_of_a_deleted_thread(db, background, mode, durability):
    app = db.open(mode).attach(line(paused := Paused()))
    app.invoke({**say("hello"), "notes": ["unchanged since"]}, thread())
    running = background(app.invoke, say("slow"), thread(), durability=durability)
    paused.wait()
    db.open().delete_thread("t")
    paused.release.set()
    with pytest.raises(ThreadConflictError, match="deleted"):
        running.result()
    assert app.get_state(thread()).values == {}
    assert talk(app, 1) == read(app)


def test_overlapping_runs_on_a_server_with_a_stricter_isolation_level(new_database, background):
    postgres = new_database("postgres")
    postgres.address = (
        postgres.address.replace("options=", "options='-cdefault_transaction_isolation=serializable ") + "'"
    )
    test_of_overlapping_exit_runs_exactly_one_wins(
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
    assert len(db.open().base.database.store.read(lambda tx: tx.parents("delta"))) == 2
