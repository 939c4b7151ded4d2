"""The compact format."""

import ormsgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, RemoveMessage

from benchmarks.workloads import chat, question, text
from delta_savers import BrokenHistoryError, StorageError
from delta_savers.codec.compact import frames, packer
from delta_savers.codec.compact.pieces import Packed, PieceIndex
from delta_savers.codec.compact.unpacker import Unpacker
from delta_savers.model.rows import Blob
from tests.support.databases import ON_DISK, STORES
from tests.support.graphs import echo, history, line, long_text, read, say, talk, thread

each_mode = pytest.mark.parametrize("mode", ["full", "delta"])


@pytest.fixture(params=STORES)
def packed(request, new_database):
    return new_database(request.param, compact=True)


@pytest.fixture(params=ON_DISK)
def packed_disk(request, new_database):
    return new_database(request.param, compact=True)


def size(saver):
    return sum(info.bytes for info in saver.threads(sizes=True))


# The last two only look as if a message's long content began in them.
contents = [{"content": long_text(0)}, b"\xa7content\xda\x04\x10", b"\xa7content\xdb\xff\xff\xff\xff"]
members = st.sampled_from(
    [None, 7, "short", "x" * 40, *map(long_text, range(3)), [long_text(0)] * 13, list(range(900)), *contents]
)
splices = st.tuples(
    st.integers(0, 60) | st.just(999), st.integers(0, 20), st.lists(members, max_size=15), st.booleans(), st.booleans()
)


@settings(max_examples=150)
@given(st.sampled_from([0, 40]), st.lists(splices, max_size=12))
def test_any_run_of_edits_reads_back_byte_for_byte(length, steps):
    pieces, stored, writers, warm = [], [], [PieceIndex(), PieceIndex()], PieceIndex()
    items = [f"{number:40}" for number in range(length)]

    def fetch(spans):
        return [p for p in pieces for chain, after, last in spans if p[0] == chain and after < p[1] <= last]

    for start, removed, added, as_dict, writer in steps:
        items[start : start + removed] = added
        blob = Blob("msgpack", ormsgpack.packb({str(n): item for n, item in enumerate(items)} if as_dict else items))
        framed, batch = packer.packed(writers[writer], lambda p: p, lambda pack, b=blob: frames.frame(tuple(pack(b))))
        writers[writer].committed(batch)
        value = Packed(*frames.unframe(framed))
        assert batch.needs <= {piece[:2] for piece in pieces}
        pieces += batch.new
        stored.append((value, blob))
        for known in (PieceIndex(), warm, writers[not writer]):
            assert Unpacker(known, lambda piece: piece, fetch).expand([value]) == [blob]
    assert Unpacker(warm, lambda piece: piece, fetch).expand([v for v, _ in stored]) == [blob for _, blob in stored]


def trim(state):
    return {"messages": [*(RemoveMessage(m.id) for m in state["messages"][:-30]), *echo(state)["messages"]]}


def edit_middle(state):
    middle = state["messages"][len(state["messages"]) // 2]
    return {"messages": [AIMessage("edited", id=middle.id), *echo(state)["messages"]]}


@each_mode
@pytest.mark.parametrize("node", [echo, trim, edit_middle, line(echo)], ids=["append", "trim", "edit", "subgraph"])
def test_storage_is_linear_with_workers_taking_turns(packed, mode, node, encrypted, redis_cache):
    serde = encrypted if node is echo else None
    savers = [packed.open(mode, serde=serde, cache=redis_cache, snapshot_frequency=5) for _ in range(2)]
    apps, sizes = [saver.attach(line(node)) for saver in savers], []
    for turn in range(75):
        live = apps[turn % 2].invoke(say(text("prose", turn * 700, 700)), thread())
        sizes += [size(savers[0])] if turn % 25 == 24 else []
    assert sizes[2] - sizes[1] < 1.2 * (sizes[1] - sizes[0])
    assert packed.open(mode, serde=serde).attach(line(node)).get_state(thread()).values == live


@each_mode
def test_both_formats_mix_in_one_thread_and_repack_goes_either_way(packed, mode, via):
    apps = [packed.open(mode, compact=compact).attach(chat(None)) for compact in (False, True)]
    for turn in range(16):
        apps[turn // 2 % 2].invoke({"messages": [question(turn)]}, thread())
    before, saver, sizes = history(apps[0]), packed.open(mode, compact=False), []
    assert history(apps[1]) == before
    for compact in (True, False, True):
        assert via(saver).repack("t", compact=compact) == len(before)
        assert history(apps[1]) == history(packed.open(mode).attach(chat(None))) == before
        assert saver.verify() == []
        sizes.append(size(saver))
        if not compact and packed.kind != "memory":
            assert history(saver.attach(chat(None)).copy({"checkpointer": packed.official()})) == before
            assert "delta_pieces" not in packed.dump()
    assert sizes[0] < sizes[1] > sizes[2]
    live = apps[1].invoke({"messages": [question(16)]}, thread())
    assert packed.open(mode).attach(chat(None)).get_state(thread()).values == live


def test_a_cold_read_replays_few_pieces_however_many_steps_made_the_list(packed, monkeypatch):
    said, fetched, store = talk(packed.open("full").attach(line(echo)), 150), [], Unpacker._store
    monkeypatch.setattr(Unpacker, "_store", lambda self, spans: (store(self, spans), fetched.append(len(self._stored))))
    assert read(packed.open("full").attach(line(echo))) == said
    assert len(fetched) == 1 and fetched[0] < 64


def test_forks_and_a_prune_within_a_long_list(packed):
    saver = packed.open("full")
    app = saver.attach(line(echo))
    said = talk(app, 40)
    for back in (3, 25, 60):
        state = list(app.get_state_history(thread(), limit=back + 1))[back]
        app.update_state(state.config, say(f"fork {back}"), "n0")
        talk(app, 18, start=100 * back)
    before = history(app)
    assert history(packed.open("full").attach(app)) == before and len(read(app)) > len(said)
    saver.prune(["t"], strategy="keep_last", keep_last=5)
    assert history(packed.open("full").attach(app)) == dict(list(before.items())[:5]) and saver.verify() == []


def test_a_value_that_does_not_change_is_still_found(packed):
    app = packed.open().attach(line(echo))
    app.invoke({**say("first"), "topic": {"kept": long_text(0)}}, thread())
    talk(app, 2)
    packed.open().prune(["t"])
    assert packed.open().attach(app).get_state(thread()).values["topic"] == {"kept": long_text(0)}


@each_mode
def test_the_official_savers_fail_loudly(packed_disk, mode):
    app = packed_disk.open(mode).attach(line(echo))
    talk(app, 2)
    with pytest.raises(NotImplementedError, match="delta-compact-1"):
        read(app.copy({"checkpointer": packed_disk.official()}))


def test_pieces_that_an_official_delete_leaves_are_found_and_removed(packed_disk):
    saver = packed_disk.open()
    app = saver.attach(line(echo))
    said = [talk(app, 8, name, words=long_text) for name in ("gone", "kept")]
    packed_disk.official().delete_thread("gone")
    assert [problem[:2] for problem in saver.verify()] == [("gone", "orphaned_pieces")]
    assert saver.vacuum(dry_run=True) == saver.verify() == saver.vacuum()
    assert saver.verify() == [] and read(packed_disk.open().attach(line(echo)), "kept") == said[1]
    assert talk(app, 8, "gone", words=long_text) == read(packed_disk.open().attach(line(echo)), "gone")
    saver.prune(["gone", "kept"], strategy="delete")
    assert packed_disk.dump() == {}


def bomb():
    """A frame that claims a terabyte."""
    return b"\x28\xb5\x2f\xfd\xe0" + (2**40).to_bytes(8, "little") + b"\x01\x00\x00"


@each_mode
@pytest.mark.parametrize(
    ("change", "blob", "found"),
    [
        ("DELETE FROM delta_pieces WHERE seq = 1", None, "missing"),
        ("UPDATE delta_pieces SET blob = ?", b"garbage", "damaged"),
        ("UPDATE delta_pieces SET blob = ?", bomb(), "claims more than"),
        ("UPDATE delta_pieces SET blob = ?", frames.frame([0, 0, [b"\x90"]]).data, "do not add up"),
    ],
    ids=["missing", "garbage", "bomb", "swapped"],
)
def test_a_bad_piece_raises(packed_disk, mode, change, blob, found):
    talk(packed_disk.open(mode).attach(line(echo)), 8, words=long_text)
    packed_disk.sql(change, *filter(None, [blob]))
    with pytest.raises(BrokenHistoryError, match=found):
        read(packed_disk.open(mode).attach(line(echo)))
    assert {problem.kind for problem in packed_disk.open().verify()} >= {"damaged_row"}


def test_a_lost_table_of_pieces_raises(packed_disk):
    talk(packed_disk.open().attach(line(echo)), 2, words=long_text)
    packed_disk.sql("DROP TABLE delta_pieces")
    with pytest.raises(BrokenHistoryError, match="missing"):
        read(packed_disk.open(compact=False).attach(line(echo)))


def test_an_unknown_version_is_refused_by_name(packed_disk):
    talk(packed_disk.open().attach(line(echo)), 2)
    packed_disk.sql(f"UPDATE {packed_disk.writes_table} SET type = 'delta-compact-2'")
    with pytest.raises(StorageError, match="delta-compact-2"):
        read(packed_disk.open().attach(line(echo)))


def test_encrypted_pieces_show_nothing_of_their_content(packed_disk, encrypted):
    app = packed_disk.open(serde=encrypted).attach(line(echo))
    for name in "ab":
        talk(app, 8, name, words=long_text)
    rows = packed_disk.sql("SELECT chain, seq, type, blob FROM delta_pieces")
    assert {row[2] for row in rows} == {"delta-compact-1+aes"}
    # Two threads with the same content have no name or bytes in common.
    assert len({row[:2] for row in rows}) == len({row[3] for row in rows}) == len(rows)
