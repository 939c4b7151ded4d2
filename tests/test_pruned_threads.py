"""A pruned thread is whole for every reader, and its open subgraph calls go on where they stopped."""

from collections import Counter

import pytest
from langgraph.types import Command, interrupt

from delta_savers import CheckpointModeMismatchError
from tests.support.databases import STORES
from tests.support.graphs import contents, echo, history, line, read, say, talk, thread
from tests.support.wrappers import Forwarding


def forwarded(saver, graph):
    return saver.attach(graph).copy({"checkpointer": Forwarding(saver)})


@pytest.fixture(params=STORES)
def store(request, new_database):
    return new_database(request.param)


def test_a_pruned_thread_is_whole_through_a_forwarding_saver(db, via):
    saver = db.open(snapshot_frequency=6)  # the first prune comes before a snapshot, and the second after it
    app = via(forwarded(saver, line(echo)))
    for start, keep_last in [(0, 1), (2, 2)]:
        said = talk(app, 2, start=start)
        saver.prune(["t"], keep_last=keep_last)
        assert read(app) == said and len(history(app)) == keep_last
    assert talk(app, 1, start=4) == read(app) == read(db.open().attach(line(echo)))


def test_a_thread_begun_with_a_command_is_whole_through_a_forwarding_saver(store):
    app = forwarded(store.open(), line(echo))
    for durability in ("sync", "exit"):
        app.invoke(Command(update=say("hi")), thread(durability), durability=durability)
        assert read(app, durability) == ["hi", "re:hi"]


def test_the_hidden_parent_is_found_by_its_id_alone(store):
    saver = store.open()
    talk(saver.attach(line(echo)), 2)
    saver.prune(["t"])
    head = saver.get_tuple(thread())
    assert saver.get_tuple(head.parent_config).config == head.parent_config
    assert list(saver.list(None)) == list(saver.list(thread())) == [head._replace(parent_config=None)]
    assert list(saver.list(head.parent_config)) == list(saver.list(thread(), before=head.config)) == []
    with pytest.raises(CheckpointModeMismatchError):
        store.open("full").get_tuple(head.parent_config)


def test_delete_all_is_the_servers_name_for_delete(store, via):
    saver = store.open()
    talk(saver.attach(line(echo)), 1)
    assert via(saver).prune(["t"], strategy="delete_all") == 3
    assert not store.dump()


SHAPES = {
    "in a persistent subgraph": lambda inner: line(line(inner, checkpointer=True)),
    "deep in a persistent subgraph": lambda inner: line(line(line(inner), checkpointer=True)),
    "in two persistent subgraphs": lambda inner: line(line(line(inner, checkpointer=True), checkpointer=True)),
}


@pytest.mark.parametrize(("kind", "mode"), [("memory", "full"), ("sqlite", "delta"), ("postgres", "delta")])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_prune_keeps_the_open_calls_of_a_subgraph_that_keeps_its_state(new_database, kind, mode, shape):
    calls = Counter()
    inner = line(lambda _: calls.update(["finished"]), lambda _: {"topic": interrupt("well?")})
    saver = new_database(kind).open(mode)
    app, outcomes = saver.attach(shape(inner)), []
    for name in ("whole", "pruned"):
        calls.clear()
        app.invoke(say("ask"), thread(name))
        app.update_state(thread(name), {"notes": ["edited"]})
        assert saver.prune([name], dry_run=name == "whole") > 0
        values = app.invoke(Command(resume="yes"), thread(name))
        outcomes.append((calls["finished"], values.get("topic"), contents(values)))
    assert outcomes == [(1, "yes", ["ask"])] * 2


@pytest.mark.parametrize("checkpointer", [None, True])
def test_a_prune_deletes_the_calls_that_are_over(store, checkpointer):
    saver = store.open()
    app = saver.attach(line(line(line(line(echo)), checkpointer=checkpointer)))
    talk(app, 2)
    before = read(app)
    saver.prune(["t"])
    left = sorted(found.config["configurable"]["checkpoint_ns"] for found in saver.list(thread()))
    assert left == (["", "n0"] if checkpointer else [""]) and read(app) == before
