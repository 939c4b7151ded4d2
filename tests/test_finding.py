"""Finding threads by metadata and by interrupt, and expiring those found."""

from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from delta_savers import InputError, SettingError, StorageError
from tests.support.graphs import Awaited, State, ask, echo, line, long_text, say, talk, thread


def ids(found):
    return [info.thread_id for info in found]


def test_where_matches_the_newest_root_checkpoint_exactly(db):
    saver = db.open()
    app = saver.attach(line(echo))
    users = {"number": 42, "text": "42", "one": 1, "true": True, "odd": "%' OR 1=1 --", "moved": 42}
    for name, user in [*users.items(), ("moved", 7)]:
        app.invoke(say("hi"), {**thread(name), "metadata": {"user": user, "a.b": name}})
    for where, expected in [
        ({"user": 42}, ["number"]),
        ({"user": "42"}, ["text"]),
        ({"user": {42, "42"}}, ["number", "text"]),
        ({"user": {42, "42"}, "a.b": "text"}, ["text"]),
        ({"user": True}, ["true"]),
        ({"user": users["odd"]}, ["odd"]),
        ({"user": "%"}, []),
        ({"nobody": None}, []),
    ]:
        assert ids(Awaited(saver).threads(where=where)) == expected, where
    assert ids(saver.threads(where={"user": {1, 42, "42"}}, limit=2)) == ["number", "one"]
    assert Awaited(saver).expire(timedelta(0), where={"user": 42}) == ["number"]
    assert {info.thread_id: info.metadata["user"] for info in saver.threads()}.keys() == users.keys() - {"number"}


def test_bad_conditions_delete_nothing(new_database):
    saver = new_database("memory").open()
    talk(saver.attach(line(echo)), 1)
    for bad in ({"where": "user=1"}, {"where": []}, {"where": {"user": object()}}, {"keep_interrupted": "no"}):
        with pytest.raises((SettingError, InputError), match=r"where|keep_interrupted"):
            saver.expire(timedelta(0), **bad)
    for bad in ({"sort": "name"}, {"sort": "size", "after": "a"}):
        with pytest.raises(SettingError, match="sort"):
            list(saver.threads(**bad))
    assert ids(saver.threads()) == ["t"]


def idle(state):
    return {}


def fail(state):
    raise OSError


def joined(second, defer=False, **options):
    builder = StateGraph(State).add_node("a", idle).add_node("b", idle).add_node("c", idle, defer=defer)
    builder.add_edge(START, "a").add_edge(["a", "b"], "c")
    return (builder.add_edge(START, "b") if second else builder).compile(**options)


def fanned_out(**options):
    builder = StateGraph(State).add_node("a", idle)
    return builder.add_conditional_edges(START, lambda _: [Send("a", {"topic": long_text(1)})]).compile(**options)


def functional():
    return entrypoint()(lambda given: interrupt("well?"))


WAITING = {
    "dynamic": lambda: line(ask),
    "dynamic in a subgraph": lambda: line(line(ask)),
    "before": lambda: line(echo, interrupt_before=["n0"]),
    "after": lambda: line(echo, echo, interrupt_after=["n0"]),
    "static in a subgraph": lambda: line(line(echo, interrupt_before=["n0"])),
    "before a join": lambda: joined(True, interrupt_before=["c"]),
    "before a deferred join": lambda: joined(True, defer=True, interrupt_before=["c"]),
    "before a send": lambda: fanned_out(interrupt_before=["a"]),
    "entrypoint": functional,
}
NOT_WAITING = {
    "finished": lambda: line(echo),
    "failed": lambda: line(fail),
    "failed in a subgraph": lambda: line(line(fail)),
    "half a join": lambda: joined(False),
}


def test_threads_that_wait_at_an_interrupt_are_shown_and_can_be_spared(db):
    saver = db.open("full")
    apps = {name: build().copy({"checkpointer": saver}) for name, build in (WAITING | NOT_WAITING).items()}
    durability = "exit" if db.compact else "sync"
    for name, app in apps.items():
        with suppress(OSError):
            app.invoke(say("ask"), thread(name), durability=durability)
    assert {info.thread_id: info.interrupted for info in saver.threads()} == {name: name in WAITING for name in apps}
    assert set(ids(saver.threads(interrupted=True))) == set(WAITING)
    assert set(saver.expire(timedelta(0), dry_run=True)) == set(apps)
    assert set(saver.expire(timedelta(0), keep_interrupted=True)) == set(NOT_WAITING)
    for name in WAITING:
        answer = Command(resume="yes") if "dynamic" in name or name == "entrypoint" else None
        apps[name].invoke(answer, thread(name), durability=durability)
    assert set(saver.expire(timedelta(0), keep_interrupted=True)) == set(WAITING)


def test_expire_spares_a_thread_that_is_interrupted_after_it_was_found(db):
    saver = db.open()
    app = saver.attach(line(ask))
    talk(app, 1, "a"), talk(app, 1, "b")

    def meanwhile(found):
        app.invoke(say("ask"), thread("a"))
        return found

    assert saver.expire(timedelta(0), keep_interrupted=True, track=meanwhile) == ["b"]


def test_without_the_key_no_thread_is_taken_for_one_that_does_not_wait(shared, encrypted):
    shared.open("full", serde=encrypted).attach(line(echo, interrupt_before=["n0"])).invoke(say("hi"), thread())
    assert ids(shared.open().threads()) == ["t"]
    with pytest.raises(StorageError, match="encrypted"):
        shared.open().expire(timedelta(0), keep_interrupted=True)
    assert shared.open(serde=encrypted).expire(timedelta(0), keep_interrupted=True) == []


def test_sorting(db):
    saver = db.open()
    app = saver.attach(line(echo))
    for name, turns in [("b", 3), ("c", 1), ("a", 2)]:
        talk(app, turns, name, words=long_text)
    assert ids(Awaited(saver).threads(sort="size")) == ["b", "a", "c"]
    assert ids(Awaited(saver).threads(sort="activity", limit=2)) == ["a", "c"]


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts the bytes that Linux reads for the process")
def test_sqlite_lists_and_expires_from_the_index_and_the_newest_rows(new_database):
    sqlite = new_database("sqlite")
    with sqlite.open("full") as saver:
        app = saver.attach(line(echo))
        for turn in range(60):
            app.update_state(thread(user="u"), {"topic": long_text(turn) * 4}, as_node="n0")
        for number in range(9):
            saver.copy_thread("t", str(number))
    file_size = Path(sqlite.address).stat().st_size

    def share_read(call):
        with sqlite.open() as cold:
            before = bytes_read()
            assert len(list(call(cold))) == 10
            return (bytes_read() - before) / file_size

    assert share_read(lambda saver: saver.threads(sizes=True)) > 0.4
    assert share_read(lambda saver: saver.threads()) < 0.04
    assert share_read(lambda saver: saver.threads(where={"user": "u"}, interrupted=False, sort="activity")) < 0.04
    assert share_read(lambda saver: saver.expire(timedelta(0), keep_interrupted=True, dry_run=True)) < 0.04
