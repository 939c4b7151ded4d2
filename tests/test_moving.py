"""Migrate, export and import."""

import io
import itertools
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlencode

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command, Send, interrupt
from psycopg.conninfo import conninfo_to_dict

from delta_savers import (
    BrokenHistoryError,
    GatedSaver,
    InMemorySaver,
    InputError,
    SettingError,
    ThreadConflictError,
    ThreadError,
)
from tests.support.databases import STORES
from tests.support.graphs import ask, contents, echo, history, line, long_text, read, say, talk, thread
from tests.support.wrappers import plain_walk
from tests.test_cli import run
from tests.test_formats import FIXTURES, released, states  # noqa: F401

graph = line(line(ask))


def outcomes(results):
    return {result.thread_id: result.outcome for result in results}


def fill(saver):
    """Threads with a fork and an open interrupt in a subgraph, with a twin, and with a stub."""
    app = saver.attach(graph)
    talk(app, 2, "open", words=long_text)
    app.invoke(say("fork"), list(app.get_state_history(thread("open")))[3].config)
    app.invoke(say("ask"), thread("open"))
    flat = saver.attach(line(ask))
    flat.invoke(say("ask"), thread("overlap"))
    asked = flat.get_state(thread("overlap")).config
    flat.invoke(Command(resume="yes"), thread("overlap"))
    flat.invoke(Command(resume="no", update=say("x")), asked)
    talk(flat, 3, "pruned")
    saver.prune(["pruned"], keep_last=2)


def everything(saver, walk=False):
    """Each checkpoint's parent, metadata, writes and state. With `walk`, as LangGraph's own walk rebuilds it."""
    app = saver.attach(line(ask))
    app = app.copy({"checkpointer": plain_walk(saver)}) if walk else app
    found = {}
    for item in saver.list(None):
        thread_id, ns, id_ = key = tuple(item.config["configurable"].values())
        state = None if ns else app.get_state(thread(thread_id, checkpoint_id=id_)).values
        found[key] = item.parent_config, item.metadata, item.pending_writes, state
    return found


def assert_resumes(saver):
    app = saver.attach(graph)
    said = read(app, "open")
    app.invoke(Command(resume="yes"), thread("open"))
    assert said[-1] == "ask" and read(app, "open") == [*said, "yes"]


@pytest.mark.parametrize(
    ("here", "there", "mode", "formats"),
    [
        (*pair, "full" if number % 4 == 0 else "delta", (number % 2 == 0, number % 3 == 0))
        for number, pair in enumerate(itertools.product(STORES, STORES))
    ],
)
def test_a_thread_arrives_whole_between_any_two_stores(new_database, here, there, mode, formats):
    source = new_database(here, formats[0]).open(mode, snapshot_frequency=3)
    fill(source)
    before = everything(source)
    for through_a_file in (False, True):
        target = new_database(there, formats[1]).open(mode)
        if through_a_file:
            source.export_threads(file := io.BytesIO())
            results = target.import_threads(io.BytesIO(file.getvalue()))
        else:
            results = source.migrate_threads(target)
        assert outcomes(results) == dict.fromkeys(["open", "overlap", "pruned"], "copied")
        assert everything(target) == everything(target, walk=True) == before
        assert target.verify() == []
        assert set(outcomes(source.migrate_threads(target)).values()) == {"unchanged"}
        assert_resumes(target)


async def test_async_twins_on_async_connections(new_database, tmp_path):
    source = new_database("sqlite", connection="aiosqlite").open()
    target, third = (new_database("postgres", connection=kind).open() for kind in ("async pool", "async connection"))
    await source.attach(graph).ainvoke(say("hi"), thread())
    assert outcomes(await source.amigrate_threads(target)) == {"t": "copied"}
    await target.aexport_threads(tmp_path / "file")
    await third.aimport_threads(tmp_path / "file")
    assert read(third.attach(graph)) == ["hi", "re:hi"]


def test_through_wrappers(new_database, exported, via):
    official = new_database("sqlite").official()
    source, target = GatedSaver(exported[0], mode="delta"), GatedSaver(official, mode="delta")
    assert outcomes(via(source).migrate_threads(target, ["a"], overwrite=True)) == {"a": "copied"}
    assert read(target.attach(line(echo)), "a") == ["0", "re:0"]
    with pytest.raises(SettingError, match="open_saver"):
        via(source).migrate_threads(official)


def test_released_threads_move_to_the_other_store(shared, released, new_database):  # noqa: F811
    target = new_database("postgres" if shared.kind == "sqlite" else "sqlite").open()
    shared.open(read_only=True).migrate_threads(target)
    assert states(target, released) == released


def test_the_official_savers_write_the_source_and_read_the_target(shared, new_database):
    other = new_database("postgres" if shared.kind == "sqlite" else "sqlite")
    topics = iter([7, "short", 1.5, "x" * 999, b"\0", None, True])
    app = line(lambda state: {**echo(state), "topic": next(topics)}, checkpointer=shared.official())
    talk(app, 7)
    shared.open(read_only=True).migrate_threads(other.open())
    assert history(app.copy({"checkpointer": other.official()})) == history(app)


@pytest.mark.parametrize("versions", [(1, 2), ("1.0", "2.0")])
@pytest.mark.parametrize("kind", ["memory", "postgres"])
def test_values_that_only_a_sqlite_row_can_hold(new_database, kind, versions):
    """Branches that share a version, a value that changed or went under one version, and a value with none."""
    sqlite, (one, two) = new_database("sqlite"), versions
    official = sqlite.official()

    def put(parent, values, version):
        seen = {"node": {"a": version}}
        checkpoint = {**empty_checkpoint(), "channel_values": values, "channel_versions": {"a": version}}
        return official.put(parent, {**checkpoint, "versions_seen": seen}, {"source": "loop"}, {})

    root = put(thread(checkpoint_ns=""), {"a": ["root"], "unversioned": ["kept"]}, one)
    for values in ({"a": ["left"]}, {"a": ["right"]}, {"a": 5}, {}):
        put(put(root, values, two), values, two)
    put(root, {"a": ["edited"]}, one)
    put(root, {}, one)
    target = new_database(kind).open()
    sqlite.open().migrate_threads(target)
    arrived = [found.checkpoint for found in target.list(thread())]
    assert [c["channel_values"] for c in arrived] == [f.checkpoint["channel_values"] for f in official.list(thread())]
    assert all(c["versions_seen"]["node"]["a"] == c["channel_versions"]["a"] for c in arrived)


def test_the_pending_sends_of_an_old_checkpoint(new_database):
    sqlite, target, sends = new_database("sqlite"), new_database("postgres").open(), [Send("node", {"n": 1})]
    sqlite.official().put(thread(checkpoint_ns=""), {**empty_checkpoint(), "v": 3, "pending_sends": sends}, {}, {})
    sqlite.open().migrate_threads(target)
    assert target.get_tuple(thread()).checkpoint["channel_values"] == {"__pregel_tasks": sends}


def test_delta_branches_that_share_versions(new_database):
    source = new_database("sqlite").open(snapshot_frequency=2)
    source.get_next_version = lambda current, _: f"{int((current or '0').partition('.')[0]) + 1:032}.0"
    app = source.attach(line(echo))
    talk(app, 2)
    for number, state in enumerate(list(app.get_state_history(thread()))):
        app.invoke(say(f"fork {number}"), state.config)
    target = new_database("postgres").open()
    source.migrate_threads(target)
    assert everything(target) == everything(target, walk=True) == everything(source)


def test_a_second_run_brings_what_changed_and_destroys_nothing(new_database):
    source, target = new_database("sqlite").open(), new_database("postgres").open()

    def twice(state):
        return {"messages": [AIMessage(interrupt("one") + interrupt("two") + interrupt("three"))]}

    here, there = source.attach(line(echo)), target.attach(line(echo))
    asks_here, asks_there = source.attach(line(twice)), target.attach(line(twice))
    for name in ("same", "grew", "converted", "pruned", "pruned past", "deleted", "went on there", "went on in both"):
        talk(here, 2, name)
    for name in ("answered", "answered there"):
        asks_here.invoke(say("hi"), thread(name))
        asks_here.invoke(Command(resume="a"), thread(name))
    source.migrate_threads(target)
    for name in ("grew", "pruned", "pruned past", "new", "went on in both", "stranger"):
        talk(here, 1, name)
    for name in ("went on there", "went on in both", "stranger"):
        talk(there, 1, name, words=lambda _: "there")
    asks_here.invoke(Command(resume="b"), thread("answered"))
    asks_there.invoke(Command(resume="b"), thread("answered there"))
    source.prune(["pruned"], keep_last=4)
    source.prune(["pruned past"], keep_last=3)
    source.convert("converted", here)
    source.delete_thread("deleted")
    conflicts = ["went on there", "went on in both", "stranger", "answered there", "pruned past"]

    def of(saver, names):
        return {key: value for key, value in everything(saver).items() if key[0] in names}

    before = everything(target)
    planned = source.migrate_threads(target, dry_run=True, keep_going=True)
    assert everything(target) == before
    kept = of(target, [*conflicts, "deleted"])
    assert source.migrate_threads(target, keep_going=True) == planned
    moved = {"same": "unchanged", "new": "copied"} | dict.fromkeys(
        ["grew", "converted", "pruned", "answered"], "replaced"
    )
    expected = moved | dict.fromkeys(conflicts, "conflict") | {"deleted": "only_in_target"}
    assert outcomes(planned) == expected
    assert of(target, moved) == of(source, moved) and of(target, [*conflicts, "deleted"]) == kept
    with pytest.raises(ThreadConflictError, match="the source lacks"):
        source.migrate_threads(target, ["stranger"])
    source.migrate_threads(target, overwrite=True)
    target.delete_thread("deleted")
    assert everything(target) == everything(source)


def test_a_live_thread_is_caught_up(new_database):
    source, target, done = new_database("sqlite").open(), new_database("postgres").open(), threading.Event()

    def migrate():
        while not done.is_set():
            source.migrate_threads(target)

    with ThreadPoolExecutor() as pool:
        migrating = pool.submit(migrate)
        try:
            talk(source.attach(line(echo)), 12)
        finally:
            done.set()
        migrating.result()
    source.migrate_threads(target)
    assert everything(target) == everything(source)


def test_a_thread_that_arrives_changed_or_cannot_be_stored_fails_alone(new_database):
    sqlite, postgres = new_database("sqlite"), new_database("postgres")
    source, target = sqlite.open(), postgres.open()
    for name in ("changed", "good", "nan"):
        talk(source.attach(line(echo)), 1, name)
    sqlite.sql("UPDATE checkpoints SET metadata = ? WHERE thread_id = 'nan'", b'{"score": NaN}')
    postgres.sql(
        """CREATE FUNCTION spoil() RETURNS trigger AS 'BEGIN NEW.blob = NEW.blob || ''x''; RETURN NEW; END'
        LANGUAGE plpgsql; CREATE TRIGGER spoil BEFORE INSERT ON checkpoint_writes FOR EACH ROW
        WHEN (NEW.thread_id = 'changed') EXECUTE FUNCTION spoil()"""
    )
    changed, good, nan = source.migrate_threads(target, keep_going=True)
    assert "did not read back" in changed.error and good.outcome == "copied" and "'score'" in nan.error
    assert {row[0] for rows in postgres.dump().values() for row in rows} == {"good"}


def test_encrypted_values_stay_encrypted(new_database, encrypted, tmp_path):
    secret, other_key = "4111111111111111", EncryptedSerializer.from_pycryptodome_aes(key=b"another 16 bytes")
    source = new_database("sqlite").open(serde=encrypted)
    app = line(lambda state: {**echo(state), "topic": int(secret)})
    source.attach(app).invoke(say(secret), thread(secret[:4]))
    source.export_threads(file := tmp_path / "file")
    for serde, message in [(None, "is encrypted"), (other_key, "another key")]:
        with pytest.raises(SettingError, match=message):
            InMemorySaver(serde=serde).import_threads(file)
    with pytest.raises(SettingError, match="needs an EncryptedSerializer"):
        source.migrate_threads(InMemorySaver())
    imported, migrated = new_database("postgres"), new_database("postgres")
    imported.open(serde=encrypted).import_threads(file)
    source.migrate_threads(migrated.open(serde=other_key))
    for database, serde in [(imported, encrypted), (migrated, other_key)]:
        assert secret not in repr(database.dump())
        assert everything(database.open(serde=serde)) == everything(source)


@pytest.mark.parametrize("kinds", [("sqlite", "postgres"), ("postgres", "sqlite")])
def test_a_serializer_of_the_users_own(new_database, kinds):
    class Reversed(JsonPlusSerializer):
        def dumps_typed(self, value):
            kind, data = super().dumps_typed(value)
            return f"reversed-{kind}", data[::-1]

        def loads_typed(self, blob):
            return super().loads_typed((blob[0].removeprefix("reversed-"), blob[1][::-1]))

    source, target = (new_database(kind).open(serde=Reversed(), snapshot_frequency=3) for kind in kinds)
    fill(source)
    source.migrate_threads(target)
    assert everything(target) == everything(source)
    with pytest.raises(SettingError, match="Reversed"):
        source.migrate_threads(InMemorySaver())


@pytest.fixture
def exported():
    source = InMemorySaver(mode="delta")
    for name in "ab":
        talk(source.attach(line(echo)), 1, name)
    source.export_threads(file := io.BytesIO())
    return source, file.getvalue()


def test_a_cut_or_damaged_file_leaves_no_half_thread(exported):
    source, data = exported
    whole, arrived = {info.thread_id: info.checkpoints for info in source.threads()}, set()
    for place in [*range(80), *range(80, len(data), 23), len(data) - 1]:
        for spoiled in (data[:place], data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]):
            target = InMemorySaver()
            with pytest.raises(InputError, match=r"cut short|damaged|not an export|in format"):
                target.import_threads(io.BytesIO(spoiled), keep_going=True)
            held = {info.thread_id: info.checkpoints for info in target.threads()}
            assert held.items() <= whole.items()
            arrived.add(tuple(held))
    assert arrived == {(), ("a",)}
    with pytest.raises(InputError, match="goes on after"):
        InMemorySaver().import_threads(io.BytesIO(data + data))


def test_an_import_overwrites_only_when_asked(exported, new_database, redis_cache):
    source, data = exported
    target = new_database("sqlite").open(cache=redis_cache)
    assert outcomes(target.import_threads(io.BytesIO(data), ["b"])) == {"b": "copied"}
    talk(target.attach(line(echo)), 1, "b", start=1)
    with pytest.raises(ThreadConflictError, match="exists already"):
        target.import_threads(io.BytesIO(data))
    assert outcomes(target.import_threads(io.BytesIO(data), keep_going=True)) == {"a": "unchanged", "b": "conflict"}
    assert len(read(target.attach(line(echo)), "b")) == 4 and redis_cache._client.keys(f"{redis_cache.key_prefix}*")
    target.import_threads(io.BytesIO(data), overwrite=True)
    assert not redis_cache._client.keys(f"{redis_cache.key_prefix}*")
    assert everything(target) == everything(source)
    with pytest.raises(ThreadError, match="no such thread"):
        target.import_threads(io.BytesIO(data), ["c"])


def test_a_file_is_written_whole_or_not_at_all(new_database, tmp_path):
    sqlite = new_database("sqlite", compact=True)
    saver, folder = sqlite.open(), tmp_path / "backups"
    folder.mkdir()
    for name in "ab":
        talk(saver.attach(line(echo)), 1, name, words=long_text)
    saver.export_threads(file := folder / "file")
    before = file.read_bytes()
    sqlite.sql("DELETE FROM delta_pieces WHERE thread_id = 'a'")
    for thread_ids, error in [(None, BrokenHistoryError), (["b", "nobody"], ThreadError)]:
        with pytest.raises(error):
            saver.export_threads(file, thread_ids)
        assert os.listdir(folder) == ["file"] and file.read_bytes() == before
    with pytest.raises(SettingError, match="not an export file"):
        saver.export_threads(sqlite.address)
    assert outcomes(saver.export_threads(partial := folder / "partial", keep_going=True))["a"] == "failed"
    assert outcomes(InMemorySaver().import_threads(partial)) == {"a": "gone", "b": "copied"}
    saver.import_threads(file, overwrite=True)
    assert saver.verify() == []


def test_memory_and_the_file_follow_the_state_and_not_the_history(new_database, tmp_path):
    source, target = new_database("sqlite").open("full"), new_database("sqlite").open("full")
    app = source.attach(line(echo))
    app.invoke(say(os.urandom(100_000).hex()), thread())
    talk(app, 40)
    size = next(source.threads(sizes=True)).bytes
    tracemalloc.start()
    try:
        source.export_threads(tmp_path / "file")
        target.import_threads(tmp_path / "file")
        assert tracemalloc.get_traced_memory()[1] < size / 3
    finally:
        tracemalloc.stop()
    assert (tmp_path / "file").stat().st_size < size / 50
    assert read(target.attach(app)) == read(app)


def test_format_1_keeps_opening(new_database):
    """The fixture holds the threads of `fill`, with pieces, and is never written again."""
    saver = new_database("postgres").open()
    saver.import_threads(FIXTURES / "threads-1.export")
    app = saver.attach(line(ask))
    assert read(app, "pruned") == ["0", "re:0", "1", "re:1", "2", "re:2"]
    assert {("ask", "yes"), ("ask", "x", "re:x")} <= {tuple(contents(v)) for v in history(app, "overlap").values()}
    assert read(app, "open") == [long_text(0), f"re:{long_text(0)}", "fork", "re:fork", "ask"]
    assert_resumes(saver)


def test_a_database_is_not_its_own_target(shared):
    with pytest.raises(SettingError, match="same database"):
        shared.open().migrate_threads(shared.open())


def test_the_commands(new_database, tmp_path):
    sqlite, postgres, file, restored = (
        new_database("sqlite"),
        new_database("postgres"),
        tmp_path / "f",
        tmp_path / "r.db",
    )
    url = f"postgresql://?{urlencode(conninfo_to_dict(postgres.address), quote_via=quote)}"
    app = sqlite.open().attach(line(echo))
    for name, user in [("t", 42), ("u", 7)]:
        app.invoke(say("hi"), thread(name, user_id=user))
    assert "2 copied" in run("migrate", sqlite.address, url, "--compact").stderr
    assert "delta-compact" in repr(postgres.dump())
    talk(postgres.open().attach(app), 1, "u")
    assert run("migrate", sqlite.address, url, code=1).stdout.split()[2:] == ["u", "conflict"]
    before = postgres.dump()
    run("migrate", sqlite.address, url, "--overwrite", input="n\n", code=5)
    run("migrate", sqlite.address, url, "--overwrite", "--dry-run")
    assert postgres.dump() == before
    (config := tmp_path / "config.yaml").write_text(f"database: {{backend: postgres, postgres_url: {url!r}}}")
    rows = run("migrate", sqlite.address, f"--target-config={config}", "--overwrite", "--yes", "--json")
    assert [row["outcome"] for row in rows] == ["unchanged", "replaced"]

    run("export", url, str(file), "--where", "user_id=1", code=4)
    run("export", url, str(file), "--dry-run")
    run("import", restored, str(file), code=2)
    assert not file.exists() and not restored.exists()
    run("export", url, str(file), "--where", "user_id=42")
    run("export", url, str(file), input="n\n", code=5)
    assert run("import", restored, str(file), "--json") == [{"thread_id": "t", "outcome": "copied", "error": None}]
    assert [message["content"] for message in run("show", restored, "t", "--json")] == ["hi", "re:hi"]
    file.write_bytes(file.read_bytes()[:-1])
    assert "cut short in thread t" in run("import", restored, str(file), code=2).stderr


def test_a_thread_with_a_part_missing_is_not_exported_and_replaces_no_copy(new_database):
    source, target = new_database("sqlite"), InMemorySaver(mode="delta")
    said = talk(source.open(snapshot_frequency=50).attach(line(echo)), 2)
    source.open().migrate_threads(target)
    talk(source.open(snapshot_frequency=50).attach(line(echo)), 1, start=2)
    source.sql("DELETE FROM writes WHERE rowid = (SELECT min(rowid) FROM writes WHERE channel = 'messages')")
    assert outcomes(source.open().migrate_threads(target, keep_going=True)) == {"t": "failed"}
    assert outcomes(source.open().export_threads(io.BytesIO(), keep_going=True)) == {"t": "failed"}
    assert read(target.attach(line(echo))) == said
