"""`TranscriptChannel` in graphs and in direct calls. The official memory saver is the oracle."""

import logging
import operator
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Annotated

import psycopg
import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from delta_savers import BrokenHistoryError, InMemorySaver, PostgresSaver, StorageError, ThreadConflictError
from delta_savers.backends.commits import Outcome
from delta_savers.backends.sql import SqlTx
from delta_savers.backends.transcripts import SqlTranscripts
from delta_savers.codec import entries
from delta_savers.model import upstream
from delta_savers.model.rows import Blob
from delta_savers.model.upstream import TranscriptConflictError, TranscriptEntry, TranscriptRef, TranscriptWrite
from tests.conftest import EFFORT, needs
from tests.support.databases import STORES, internals
from tests.support.graphs import (
    Paused,
    State,
    contents,
    delta_state,
    echo,
    history,
    line,
    long_text,
    read,
    say,
    talk,
    thread,
    transcript_state,
)

pytestmark = needs("langgraph", "1.3")
in_one_format = pytest.mark.parametrize("compact", [False], ids=["official"])


def chat(saver, node=echo):
    return line(node, state=transcript_state(), checkpointer=saver)


def edit(app, place, text, thread_id="t"):
    message = app.get_state(thread(thread_id)).values["messages"][place]
    app.update_state(thread(thread_id), {"messages": [AIMessage(text, id=message.id)]})


def states(app, thread_id="t"):
    return [contents(values) for values in history(app, thread_id).values()]


def test_appends_edits_and_forks_read_as_on_the_oracle(db, via, caplog):
    def play(app):
        talk(via(app), 2)
        old = app.get_state(thread()).config
        talk(via(app), 1, start=2, durability="exit")
        edit(app, 1, "edited")
        via(app).invoke(say("fork"), old, durability="sync")
        last = app.get_state(thread()).values["messages"][-1]
        via(app).update_state(thread(), {"messages": [RemoveMessage(last.id)]})
        via(app).invoke(say("on"), thread())
        return states(app)

    mode, expected = "full" if db.compact else "delta", play(chat(OfficialMemory()))
    with caplog.at_level(logging.WARNING):
        assert play(db.open(mode).attach(chat(None))) == expected
    assert expected[0] == ["0", "re:0", "1", "re:1", "fork", "on", "re:on"]
    assert states(chat(db.open(mode))) == expected
    assert not caplog.records


def random_write(chance, number, parent_refs, known, may_err):
    """A write that keeps the rules, or sometimes, if it `may_err`, one with a field or two changed."""
    old_id, old_head = chance.choice(parent_refs) if parent_refs else (None, 0)
    shared = chance.randint(0, old_head)
    fields = {"transcript_id": f"new{number}", "base": 0, "parent_transcript_id": None, "fork_seq": None}
    if old_id and chance.random() < 0.6:
        fields |= {"transcript_id": old_id, "base": old_head}
    elif old_id:
        fields |= {"base": shared, "parent_transcript_id": old_id, "fork_seq": shared}
    while may_err and chance.random() < 0.4:
        name = chance.choice(list(fields))
        fields[name] = chance.choice(known) if name.endswith("id") else chance.randint(0, old_head + 1)
    head = fields["base"] + chance.choice([0, 1, 1, 2, 3])
    added = [TranscriptEntry(seq, f"m{seq}", [number, seq], "text") for seq in range(fields["base"] + 1, head + 1)]
    if may_err and added and chance.random() < 0.05:
        added[-1] = added[-1]._replace(**chance.choice([{"seq": head + 1}, {"message_id": ""}]))
    return TranscriptWrite(head=head, entries=added, **fields)


def outcome(call):
    try:
        return call()
    except TranscriptConflictError:
        return "conflict"
    except ValueError:
        return "refused"


@in_one_format
def test_direct_calls_are_taken_or_refused_as_by_the_oracle(db):
    chance, tally, known = random.Random(1), Counter(), ["unknown"]
    ours, reader, oracle = db.open("full"), db.open("full"), OfficialMemory()
    puts = [(None, {"id": None, "channel_values": {}, "channel_versions": {}}, {})]
    for number in range(1, 90 * EFFORT):
        parent = chance.choice(puts[-4:])[1]
        values, versions = {}, dict(parent["channel_versions"])
        held = {channel: TranscriptRef(w.transcript_id, w.head) for channel, w in parent["channel_values"].items()}
        for channel in "ab":
            if channel in held and chance.random() < 0.5:
                values[channel] = held[channel]
            else:
                refs = [held[channel]] if channel in held else []
                values[channel] = random_write(chance, f"{number}{channel}", refs, known, may_err=channel == "a")
                versions[channel] = number
        moved = {channel: number for channel in versions if versions[channel] == number}
        checkpoint = empty_checkpoint() | {"id": f"{number:05}", "channel_values": values, "channel_versions": versions}
        parent_id = parent["id"]
        if is_replay := len(puts) > 1 and chance.random() < 0.25:
            parent_id, checkpoint, moved = chance.choice(puts[1:])
            if (write := checkpoint["channel_values"]["a"]) and getattr(write, "entries", None):
                renamed = write._replace(entries=[entry._replace(message_id="other") for entry in write.entries])
                write = chance.choice([write, renamed, renamed, write._replace(transcript_id="other")])
                checkpoint = checkpoint | {"channel_values": checkpoint["channel_values"] | {"a": write}}
        arguments = thread(checkpoint_ns="", checkpoint_id=parent_id), checkpoint, {}, moved
        expected = outcome(lambda: oracle.put(*arguments))  # noqa: B023
        assert outcome(lambda: ours.put(*arguments)) == expected, checkpoint  # noqa: B023
        tally[is_replay, expected if isinstance(expected, str) else "stored"] += 1
        if not (is_replay or isinstance(expected, str)):
            puts.append((parent_id, checkpoint, moved))
            known += [write.transcript_id for write in values.values()]
        asked = {"config": thread(), "ref": TranscriptRef(chance.choice(known[-6:]), chance.randrange(8))}
        found = [outcome(lambda: saver.get_transcript(**asked)) for saver in (oracle, ours, reader)]  # noqa: B023
        assert found[0] == found[1] == found[2]
    assert len(tally) == 6, tally
    assert [problem for problem in ours.verify() if problem.kind != "orphaned_entries"] == []


@pytest.mark.parametrize("meanwhile", ["run", "update"])
@in_one_format
def test_overlapping_runs_each_keep_their_own_messages_and_delta_writes(db, meanwhile):
    def play(open_app):
        def node(state):
            return paused(state) | {"notes": [state["messages"][-1].content]}

        paused = Paused()
        graph = line(node, state=transcript_state(notes=Annotated[list, operator.add]))
        app, other = open_app(graph), open_app(graph)
        talk(app, 1)
        with ThreadPoolExecutor() as pool:
            slow = pool.submit(app.invoke, say("slow"), thread(), durability="sync")
            paused.wait()
            if meanwhile == "run":
                other.invoke(say("fast"), thread(), durability="sync")
            else:
                other.update_state(thread(), say("fast") | {"notes": ["updated"]}, "n0")
            paused.release.set()
            slow.result()
        return [(contents(values), values["notes"]) for values in history(other).values()]

    oracle = OfficialMemory()
    expected = play(lambda graph: graph.copy({"checkpointer": oracle}))
    assert expected[0] == (["0", "re:0", "slow", "re:slow"], ["0", "slow"])
    assert play(lambda graph: db.open().attach(graph, ["notes"])) == expected


@in_one_format
def test_a_run_whose_append_comes_second_keeps_its_own_delta_writes(db):
    """The checkpoint that is refused, and then sent again, has a rival's writes at its parent."""

    def overtaken(state):
        if waiting:
            app.update_state(waiting.pop(), {"messages": [AIMessage("rival")], "notes": ["rival"]}, "n0")
        return {"messages": [AIMessage("mine")], "notes": ["mine"]}

    graph = line(overtaken, state=transcript_state(notes=Annotated[list, operator.add]), interrupt_before=["n0"])
    app = db.open().attach(graph, ["notes"])
    app.invoke(say("question"), thread())
    waiting = [app.get_state(thread()).config]
    app.invoke(None, thread(), durability="sync")
    found = [(contents(values), values["notes"]) for values in history(db.open().attach(graph, ["notes"])).values()]
    assert found[:2] == [(["question", "mine"], ["mine"]), (["question", "rival"], ["rival"])]


def test_workers_that_all_begin_at_once_make_the_table_and_lose_no_turn(disk):
    apps = [chat(disk.open("full")) for _ in range(4)]
    together = threading.Barrier(len(apps))

    def converse(number):
        together.wait()
        own = talk(apps[number], 1, f"own{number}")
        together.wait()
        return own, [contents(apps[number].invoke(say(f"{number}.{turn}"), thread("own0"))) for turn in range(4)]

    with ThreadPoolExecutor(len(apps)) as pool:
        results = list(pool.map(converse, range(len(apps))))
    stored = states(chat(saver := disk.open("full")), "own0")
    assert all(own == ["0", "re:0"] and all(turn in stored for turn in turns) for own, turns in results)
    assert saver.verify() == []


def test_of_two_appends_in_one_shared_commit_one_is_stored(shared, monkeypatch):
    app = chat(shared.open("full"))
    talk(app, 2)
    store, changes = internals(app.checkpointer).store, []
    commit = store.commit
    monkeypatch.setattr(store, "commit", lambda change, deadline: changes.append(change) or commit(change, deadline))
    talk(app, 1, start=2, durability="sync")
    last = next(change for change in reversed(changes) if change.entries)
    rivals = [
        type(last)(
            key := last.key.at(name),
            1,
            None,
            (),
            last.row._replace(key=key, parent_id=name * 2),
            entries=[entry._replace(seq=entry.seq + 1) for entry in last.entries],
        )
        for name in "xy"
    ]
    first, second = store.commit_all(rivals, store.deadline())
    assert first is Outcome.STORED and second is not Outcome.STORED
    assert store.commit_all(rivals[1:], store.deadline()) == [Outcome.REFUSED]


@in_one_format
def test_the_table_and_the_entries_are_part_of_the_callers_transaction(postgres):
    with closing(psycopg.connect(postgres.address, autocommit=True)) as connection:
        app = chat(PostgresSaver(connection, compact=postgres.compact))
        with connection.transaction(force_rollback=True):
            assert talk(app, 2) == read(app)
        assert postgres.dump() == {} and postgres.sql("SELECT to_regclass('delta_transcripts')") == [(None,)]
        with connection.transaction():
            said = talk(app, 2)
    assert read(chat(postgres.open("full"))) == said


@in_one_format
def test_an_old_snapshot_cannot_replace_entries_that_it_does_not_see(postgres):
    talk(other := chat(postgres.open("full")), 1)
    with closing(psycopg.connect(postgres.address, autocommit=True)) as connection:
        app = chat(PostgresSaver(connection, compact=postgres.compact))
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        with pytest.raises(ThreadConflictError), connection.transaction():
            read(app)
            said = talk(other, 1, start=1)
            app.invoke(say("late"), thread())
    assert read(chat(postgres.open("full"))) == said


@in_one_format
def test_a_run_on_a_deleted_thread_leaves_no_entry(db):
    def node(state):
        if state["messages"][-1].content == "1":
            db.open("full").delete_thread("t")
        return echo(state)

    with pytest.raises(ThreadConflictError):
        talk(chat(db.open("full"), node), 2, durability="sync")
    assert db.dump() == {}


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("order", ["transcript delta plain", "transcript plain delta", "delta transcript plain"])
def test_a_thread_moves_between_the_three_kinds_of_channel(new_database, store, order):
    kinds = {"transcript": transcript_state(), "delta": delta_state(3), "plain": State}
    saver, oracle = new_database(store).open(), OfficialMemory()
    for place, kind in enumerate([*order.split(), "transcript"]):
        ours, theirs = (line(echo, state=kinds[kind], checkpointer=side) for side in (saver, oracle))
        assert talk(ours, 1, start=place) == talk(theirs, 1, start=place) == read(ours)
        assert states(ours) == states(theirs)
    assert saver.verify() == []


class Wrapping(JsonPlusSerializer):
    """A serializer whose bytes mean nothing to the saver."""

    def dumps_typed(self, value):
        kind, data = super().dumps_typed(value)
        return f"wrapped-{kind}", bytes(1500) + data

    def loads_typed(self, stored):
        return super().loads_typed((stored[0].removeprefix("wrapped-"), stored[1][1500:]))


def test_another_serializers_pointers_keep_their_entries(db):
    app = chat(saver := db.open("full", serde=Wrapping()))
    said = talk(app, 2)
    saver.prune(["t"])
    assert saver.vacuum() == saver.verify() == []
    assert talk(app, 1, start=2)[:4] == said == read(chat(db.open("full", serde=Wrapping())))[:4]


def test_encryption_leaves_no_text_or_id_readable(db, encrypted):
    def node(_):
        return {"messages": [AIMessage("confidential answer", id="confidential-id")]}

    chat(db.open("full", serde=encrypted), node).invoke(say("confidential question"), thread())
    assert "confidential" not in repr(db.dump())
    assert read(chat(db.open("full", serde=encrypted))) == ["confidential question", "confidential answer"]


@in_one_format
def test_each_read_gives_objects_of_its_own(db):
    app = chat(db.open("full"))
    app.update_state(thread(), {"messages": [AIMessage(str(n)) for n in range(70)]}, "n0")
    for _ in range(6):
        values = app.get_state(thread()).values
        assert contents(values) == list(map(str, range(70)))
        for message in values["messages"]:
            message.content = "scribbled"


@in_one_format
def test_a_worker_notices_that_entries_it_remembers_were_replaced(db):
    app, other = chat(db.open("full")), chat(db.open("full"))
    talk(other, 1)
    other.invoke(say("undone"), thread() | {"metadata": {"run_id": "undone"}})
    assert read(app) == ["0", "re:0", "undone", "re:undone"]
    other.checkpointer.delete_for_runs(["undone"])
    assert talk(other, 1, start=1) == read(app)


@pytest.mark.parametrize("damage", ["seq = 2", "seq = 6", "seq >= 0", "table"])
def test_a_missing_entry_is_an_error_and_verify_finds_it(shared, damage):
    talk(app := chat(shared.open("full")), 3)
    edit(app, 4, "edited")
    talk(app, 1, start=3)
    where = f"DELETE FROM delta_transcripts WHERE {damage}"
    shared.sql("DROP TABLE delta_transcripts" if damage == "table" else where)
    with pytest.raises(BrokenHistoryError, match=r"entry [126] of transcript .* is missing"):
        read(chat(saver := shared.open("full")))
    assert {problem.kind for problem in saver.verify()} == {"broken_chain"}


def test_a_damaged_entry_and_a_newer_format_are_told_apart(disk):
    talk(chat(disk.open("full")), 2)
    disk.sql("UPDATE delta_transcripts SET blob = substr(blob, 1, 20) WHERE seq = 3")
    with pytest.raises(BrokenHistoryError, match="damaged"):
        read(chat(saver := disk.open("full")))
    assert [problem.kind for problem in saver.verify()] == ["damaged_row"]
    disk.sql("UPDATE delta_transcripts SET type = 'delta-transcript-2'")
    with pytest.raises(StorageError, match="Upgrade"):
        read(chat(disk.open("full")))


def test_a_read_is_as_many_queries_after_many_forks_and_fetches_only_what_is_new(shared, monkeypatch):
    def counted(tx, statement, *parameters):
        queries.append(statement)
        return sql(tx, statement, *parameters)

    def noted(*arguments):
        fetched.extend(found := resolved(*arguments))
        return found

    def cost(app):
        del queries[:], fetched[:]
        read(app)
        return len(queries), len(fetched)

    app, queries, fetched = chat(shared.open("full")), [], []
    (kind,) = [kind for kind in SqlTx.__subclasses__() if kind.__name__.lower().startswith(shared.kind)]
    sql, resolved = kind.sql, SqlTranscripts.resolved
    monkeypatch.setattr(kind, "sql", counted)
    monkeypatch.setattr(SqlTranscripts, "resolved", noted)
    talk(app, 1)
    assert cost(chat(shared.open("full"))) == (3, 2)
    for turn in range(1, 12):
        talk(app, 1, start=turn)
        edit(app, -1, f"edit {turn}")
        assert cost(app) == (2, 2)
    assert cost(chat(shared.open("full"))) == (3, 24)
    assert cost(app) == (2, 1)


@pytest.mark.parametrize("store", STORES)
def test_appends_take_no_lock_and_storage_grows_in_step_with_them(new_database, store, monkeypatch):
    app = chat(saver := new_database(store).open("full"))
    sizes = []
    for start in (0, 10, 20):
        talk(app, 10, start=start, words=long_text)
        monkeypatch.setattr(internals(saver).store, "write", None)
        sizes.append(saver.thread_sizes(["t"])[0].bytes)
    assert 0.8 * sizes[0] < sizes[2] - sizes[1] < 1.2 * sizes[0]


def test_an_override_of_get_transcript_serves_async_calls_too(via):
    class Counting(InMemorySaver):
        def get_transcript(self, **arguments):
            heads.append(arguments["ref"].head)
            return super().get_transcript(**arguments)

    heads = []
    talk(via(chat(Counting())), 3)
    assert heads == [2, 4]


def test_a_pointer_is_stored_as_we_think():
    blob = Blob(*JsonPlusSerializer().dumps_typed(TranscriptRef("id", 7)))
    assert entries.pointer_in(blob) == ("id", 7)
    assert upstream.is_transcript(chat(None).channels["messages"])
