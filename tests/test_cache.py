"""The cache is invisible."""

import gc
import signal
import threading
import time
import tracemalloc
from contextlib import closing

import pytest
import redis
import redis.asyncio
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.types import Command

from benchmarks.workloads import transcript
from delta_cache import COUNTERS, bounded, process, write_queue
from delta_cache import redis as redis_backend
from delta_savers import (
    CachedHistorySaver,
    GatedSaver,
    InMemorySaver,
    MemoryCache,
    RedisCache,
    SettingError,
    from_config,
)
from delta_savers.codec.memo import Memos
from delta_savers.config import DatabaseConfig
from delta_savers.engine import cache_records
from tests.support import servers
from tests.support.databases import internals
from tests.support.graphs import ask, delta_state, echo, history, line, long_text, read, say, talk, thread


@pytest.fixture(params=["memory", "redis"])
def backend(request):
    return MemoryCache() if request.param == "memory" else request.getfixturevalue("redis_cache")


def keys(cache):
    cache.flush()
    return cache._client.keys(f"{cache.key_prefix}*")


def test_writes_fill_the_cache_so_no_turn_walks_the_store(db, backend, via):
    saver = db.open(cache=backend, snapshot_frequency=7)
    app = via(saver.attach(line(echo)))
    assert talk(app, 12) == read(app)
    stats = saver.stats()
    assert (stats["full_walks"], stats["misses"], stats["errors"]) == (0, 0, 0)
    assert stats["hits"] == stats["compose_hits"] == 11


def test_a_cold_read_fills_it_and_workers_share_redis(db, redis_cache):
    said = talk(db.open(cache=None).attach(line(echo)), 3)
    assert [read(db.open(cache=redis_cache).attach(line(echo))) for _ in range(3)] == [said] * 3
    assert (redis_cache.stats()["full_walks"], redis_cache.stats()["hits"]) == (1, 2)


def test_a_long_history_is_folded_and_still_right(backend):
    saver = InMemorySaver(mode="delta", snapshot_frequency=10_000, cache=backend)
    app = saver.attach(line(echo))
    assert talk(app, 140) == read(app)
    assert saver.stats()["full_walks"] == 0


@pytest.mark.parametrize("options", [{"cache": None, "mode": "delta"}, {"mode": "full"}])
def test_stats_are_zero_when_the_cache_is_off_or_the_mode_is_full(options):
    saver = InMemorySaver(**options)
    talk(saver.attach(line(echo)), 3)
    assert saver.stats() == dict.fromkeys(COUNTERS, 0)


def test_a_hundred_threads_fit_the_defaults_with_one_snapshot_each():
    saver = InMemorySaver(mode="delta", snapshot_frequency=7)
    app = saver.attach(line(echo))
    for turn in range(6):
        for number in range(100):
            talk(app, 1, str(number), turn, long_text)
    stats = saver.stats()
    assert (stats["entries"], stats["evictions"], stats["full_walks"]) == (100, 0, 0)
    assert stats["bytes"] < 100 * 1.5 * 12 * len(long_text(0))


@pytest.mark.parametrize("limit", [{"max_entries": 2}, {"max_bytes": 30_000}, {"max_bytes": 10}])
def test_the_memory_cache_keeps_to_its_bounds(limit):
    saver = InMemorySaver(mode="delta", cache=MemoryCache(**limit))
    app = saver.attach(line(echo))
    for name in "abcde":
        assert talk(app, 3, name, words=long_text) == read(app, name)
    stats = saver.stats()
    assert stats["evictions"] and stats["entries"] <= 2 and stats["bytes"] <= limit.get("max_bytes", 10**6)


@pytest.mark.parametrize("limit", [0, 2**16, 2**21])
@pytest.mark.parametrize("mode", ["full", "delta"])
def test_one_limit_bounds_all_that_a_saver_keeps(new_database, compact, mode, limit):
    def kept():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    saver = new_database("sqlite", compact).open(mode, snapshot_frequency=1, memory_limit=limit)
    app, messages, names = saver.attach(line(echo)), transcript(24), list(map(str, range(10 if limit > 2**20 else 2)))
    for name in names:
        app.update_state(thread(name), {"messages": messages}, "n0")
    tracemalloc.start()
    try:
        for name in names:
            assert len(talk(app, 1, name)) == 2
            assert all(len(read(app, name)) == 98 for _ in range(4))
        full = kept()
        for name in names:
            internals(saver).forget(name)
        assert limit // 3 - 2**16 < full - kept() <= limit + 2**12
    finally:
        tracemalloc.stop()


def test_the_thread_that_was_used_longest_ago_goes_first_and_whole():
    memos = Memos(2**20)
    for name in "abc":
        memos.weigh(memos.of(name), "part", 240_000)
        memos.write(name, {"group": {"id": b"step"}}, memos.read(name, []).lease, [])
    memos.of("a")
    memos.weigh(memos.of("d"), "part", 240_000)
    memos.weigh(memos.of("too large"), "part", 2**20)
    assert [(bool(memos.of(n).groups), bool(memos.of(n).sizes)) for n in "abc"] == [(1, 1), (0, 0), (1, 1)]
    assert memos.stats()["evictions"] == 1


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_the_compact_format_stays_small_with_no_memory(new_database, mode):
    sizes = []
    for limit in (0, 2**27):
        saver = new_database("sqlite", compact=True).open(mode, snapshot_frequency=3, memory_limit=limit)
        assert talk(app := saver.attach(line(echo)), 12, words=long_text, durability="sync") == read(app)
        sizes.append(next(iter(saver.threads(sizes=True))).bytes)
    assert sizes[0] < 3 * sizes[1]


SIZES = {"128MiB": 2**27, "128Mi": 2**27, " 256 mb": 256e6, "1.5G": 1.5e9, "65536": 2**16, 2**20: 2**20, 1e9: 1e9, 0: 0}


def test_a_memory_limit_is_a_size_as_people_type_it():
    for typed, size in SIZES.items():
        savers = [
            InMemorySaver(memory_limit=typed),
            DatabaseConfig(checkpoint_memory_limit=typed).open(),
            DatabaseConfig(checkpoint_cache={"max_entries": 5}).open(memory_limit=typed),
            GatedSaver(OfficialMemory(), memory_limit=typed),
            CachedHistorySaver(OfficialMemory(), memory_limit=typed),
        ]
        assert {saver._settings.memos.limit for saver in savers} == {size}
    for wrong in (128, "0.5", -1, True, None, "lots", "1 MB of it", "nan"):
        with pytest.raises(SettingError, match=r"memory_limit.*bytes"):
            InMemorySaver(memory_limit=wrong)
    with pytest.raises(SettingError, match=r"database\.checkpoint_memory_limit.*bytes"):
        from_config({"backend": "memory", "checkpoint_memory_limit": 128})


def test_max_entries_in_a_config_bounds_the_threads():
    saver = DatabaseConfig(checkpoint_channel_mode="delta", checkpoint_cache={"max_entries": 2}).open()
    for name in "abc":
        talk(saver.attach(line(echo)), 1, name)
    assert (saver.stats()["entries"], saver.stats()["evictions"]) == (2, 1)


def calling(name):
    return AIMessage("ok", id=name, tool_calls=[{"name": "f", "args": {"nested": []}, "id": name}])


def scribble(messages):
    for message in messages:
        message.content = "scribbled"
        message.additional_kwargs["scribbled"] = True
        for call in getattr(message, "tool_calls", ()):
            call["args"]["nested"].append(1)


def shown(snapshot):
    return [repr(vars(message)) for message in snapshot.values["messages"]]


def vandal(state):
    scribble(state["messages"][:-1])
    return {"messages": [calling(f"re:{len(state['messages'])}")]}


@pytest.mark.parametrize("earlier", [0, 130])
def test_editing_a_message_in_place_never_changes_a_saved_checkpoint(db, cache, earlier):
    """A long list is copied in blocks of 32 once it has been read a few times, so each head is read many times."""
    app, cold = (db.open(cache=each, snapshot_frequency=5).attach(line(vandal)) for each in (cache, None))
    app.update_state(thread(), {"messages": [calling(str(number)) for number in range(earlier)]}, "n0")
    saved = {}
    for turn in range(6):
        scribble(app.invoke(say(str(turn)), thread(), durability="sync")["messages"])
        for _ in range(6):
            head = app.get_state(thread())
            assert shown(head) == saved.setdefault(head.config["configurable"]["checkpoint_id"], shown(head))
            scribble(head.values["messages"])
    assert len(read(app)) == earlier + 12
    for reader in (app, cold):
        assert {each: shown(reader.get_state(thread(checkpoint_id=each))) for each in saved} == saved


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_deleting_a_thread_purges_exactly_that_thread(new_database, backend, mode):
    sqlite, names = new_database("sqlite"), ["a", "a:b", "*", "x[1]", "x1", "{a}", "a b\n"]
    app = sqlite.open(cache=backend).attach(line(echo))
    for name in names:
        talk(app, 2, name)
    while names:
        sqlite.open(mode, cache=backend).delete_thread(names.pop(0))
        assert (len(keys(backend)) if backend.name == "redis" else backend.stats()["entries"]) == len(names)
        assert all(len(read(app, name)) == 4 for name in names)
    assert backend.stats()["full_walks"] == 0


def test_a_read_in_flight_cannot_refill_the_cache_after_a_delete(db, backend, redis_url):
    class DeletedBeforeTheFill(type(backend)):
        def write(self, *args, **kwargs):
            deleter.delete_thread("t")
            return super().write(*args, **kwargs)

    talk(db.open(cache=None).attach(line(echo)), 2)
    if backend.name == "redis":
        backend = db.stack.enter_context(closing(DeletedBeforeTheFill(redis_url, key_prefix=backend.key_prefix)))
    else:
        backend = DeletedBeforeTheFill()
    reader, deleter = db.open(cache=backend), db.open(cache=backend)
    assert len(read(reader.attach(line(echo)))) == 4
    assert deleter.thread_mode("t") is None
    assert (keys(backend) if backend.name == "redis" else backend.stats()["bytes"]) in ([], 0)


def test_an_idle_worker_lets_go_of_a_thread_by_itself(monkeypatch):
    monkeypatch.setattr(bounded, "MAX_AGE_SECONDS", 1.0)
    monkeypatch.setattr(process, "SWEEP_SECONDS", 0.05)
    saver = InMemorySaver(mode="delta", cache=(cache := MemoryCache()))
    talk(saver.attach(line(echo)), 1)
    held = [cache._entries(), internals(saver).codec.memos._entries()]
    assert servers.wait_until(lambda: not any(each.size or each.values() for each in held), "the entries to go")


def test_redis_keys_have_the_prefix_and_a_ttl_and_show_nothing(new_database, redis_url, redis_cache, encrypted):
    for database in (new_database("sqlite"), new_database("sqlite"), new_database("postgres")):
        app = database.open(cache=redis_cache, serde=encrypted).attach(line(echo))
        assert talk(app, 2, "private-id", words=lambda _, db=database: f"secret {db.address}") == read(
            app, "private-id"
        )
    client = redis_cache._client
    assert len(keys(redis_cache)) == 3 and redis_cache.stats()["full_walks"] == 0
    for key in keys(redis_cache):
        assert 0 < client.ttl(key) <= 86400
        assert not any(word in repr((key, client.hgetall(key))) for word in ("private-id", "secret"))
    with closing(RedisCache(redis_url, ttl_seconds=0, key_prefix=f"forever{redis_cache.key_prefix}")) as forever:
        talk(InMemorySaver(mode="delta", cache=forever).attach(line(echo)), 1)
        assert [client.ttl(key) for key in keys(forever)] == [-1]
        client.delete(*keys(forever))


def test_a_client_that_cannot_work_is_refused(redis_url):
    with pytest.raises(ValueError, match="synchronous"):
        RedisCache(redis.asyncio.Redis.from_url(redis_url))
    with pytest.raises(ValueError, match="decode_responses"):
        RedisCache(redis.Redis.from_url(redis_url, decode_responses=True))


def _swap(client):
    first, second = client.keys()
    client.rename(first, "spare")
    client.rename(second, first)
    client.rename("spare", second)


def _overwrite(garble):
    def fault(server):
        for key in server.client.scan_iter():
            for name, value in server.client.hgetall(key).items():
                server.client.hset(key, name, garble(value))

    return fault


def _copy_records(server):
    """Give each record the bytes of a valid one from elsewhere."""
    donor = max((v for key in server.client.scan_iter() for v in server.client.hvals(key)), key=len)
    _overwrite(lambda value: donor if len(value) > 60 else value)(server)


FAULTS = {
    "stopped": (lambda s: s.stop(), lambda s: s.start()),
    "frozen": (lambda s: s.process.send_signal(signal.SIGSTOP), lambda s: s.process.send_signal(signal.SIGCONT)),
    "full": (lambda s: s.client.config_set("maxmemory", 1), lambda s: s.client.config_set("maxmemory", 0)),
    "flushed": (lambda s: s.client.flushall(), None),
    "garbage": (_overwrite(lambda value: b"\xff\x00garbage"), None),
    "one bit": (_overwrite(lambda value: value.replace(b"re:", b"rd:")), None),
    "wrong type": (lambda s: [s.client.set(key, "text") for key in s.client.scan_iter()], None),
    "another thread's entry": (lambda s: _swap(s.client), None),
    "another record": (_copy_records, None),
}


@pytest.mark.parametrize("own_client", [False, True], ids=["url", "client"])
@pytest.mark.parametrize(("fault", "repair"), FAULTS.values(), ids=FAULTS)
def test_a_redis_fault_in_the_middle_of_a_run_changes_no_answer(fault, repair, own_client, new_database, monkeypatch):
    monkeypatch.setattr(redis_backend, "PAUSE_SECONDS", 0.3)

    def node(state):
        if state["messages"][-1].content == "2":
            cache.flush()
            fault(server)
        return echo(state)

    def new_worker():
        return database.open(cache=cache, snapshot_frequency=50).attach(line(node))

    database = new_database("sqlite")
    with servers.Redis() as server:
        cache = RedisCache(redis.Redis.from_url(server.url, socket_timeout=None) if own_client else server.url)
        app = new_worker()
        talk(app, 2, "other", words=long_text)
        said = talk(app, 6, durability="sync")
        assert read(app) == read(new_worker()) == said and cache.stats()["misses"]
        if repair:
            repair(server)
        hits = cache.stats()["hits"]
        servers.wait_until(lambda: read(new_worker()) == said and cache.stats()["hits"] > hits, "caching to resume")


def test_a_hung_redis_is_not_waited_for_on_every_call_and_gets_the_purge_it_missed(monkeypatch):
    monkeypatch.setattr(redis_backend, "PAUSE_SECONDS", 600)
    with servers.Redis() as server:
        saver = InMemorySaver(mode="delta", cache=(cache := RedisCache(server.url)))
        talk(app := saver.attach(line(echo)), 2)
        server.process.send_signal(signal.SIGSTOP)
        assert talk(app, 5, start=2) == read(app)
        cache.flush()
        saver.delete_thread("t")
        assert (saver.stats()["errors"], saver.stats()["misses"]) == (1, 0)
        server.process.send_signal(signal.SIGCONT)
        assert server.client.keys()
        cache._paused_until = time.monotonic()
        servers.wait_until(lambda: not server.client.keys(), "the purge")


@pytest.fixture
def workers(new_database, redis_url, redis_cache):
    """Two savers on one database, each with its own connection to one Redis."""
    database = new_database("sqlite")
    with closing(RedisCache(redis_url, key_prefix=redis_cache.key_prefix)) as other:
        yield [(database.open(cache=cache, snapshot_frequency=8), cache) for cache in (redis_cache, other)]


def test_workers_send_and_fetch_only_what_is_new(workers):
    def traffic():
        counts = cache._client.info("stats")
        return counts["total_net_input_bytes"] + counts["total_net_output_bytes"]

    seeded, before = transcript(300), 0
    workers[0][0].attach(line(echo)).update_state(thread(), {"messages": seeded}, "n0")
    for turn in range(16):
        workers[1 - turn % 2][1].flush()
        saver, cache = workers[turn % 2]
        before = traffic() if turn == 6 else before
        assert len(saver.attach(line(echo)).invoke(say(str(turn)), thread())["messages"]) == 1202 + 2 * turn
    # Two snapshots went by. Whole, each would have been sent once and fetched once.
    assert traffic() - before < len(repr(seeded)) and [saver.stats()["misses"] for saver, _ in workers] == [0, 0]


@pytest.mark.parametrize("secret", [False, True], ids=["plain", "encrypted"])
def test_snapshots_that_share_chunks_read_as_without_a_cache(new_database, backend, encrypted, secret, monkeypatch):
    monkeypatch.setattr(cache_records, "CHUNK_BYTES", 100)
    database, options = new_database("sqlite"), {"snapshot_frequency": 3, "serde": encrypted if secret else None}
    *apps, cold = (database.open(cache=each, **options).attach(line(echo)) for each in (backend, backend, None))
    for turn in range(12):
        talk(app := apps[turn % 2], 1, start=turn)
        edited = app.get_state(thread()).values["messages"][turn]
        edit = RemoveMessage(edited.id) if turn % 3 else edited.model_copy(update={"content": edited.content.upper()})
        app.update_state(thread(), {"messages": [edit]}, "n0")
        if turn == 8 and backend.name == "redis":
            (key,) = keys(backend)
            assert backend._client.hdel(key, max(name for name in backend._client.hkeys(key) if b":#" in name))
        assert read(apps[0]) == read(apps[1]) == read(cold)
    assert backend.stats()["hits"] > 8 * backend.stats()["misses"]


def test_paging_through_old_states_leaves_the_newest_in_redis(workers):
    (writer, cache), (reader, _) = workers
    said = talk(app := writer.attach(line(echo)), 11)
    assert history(app) and writer.stats()["misses"]
    cache.flush()
    assert read(reader.attach(line(echo))) == said and reader.stats()["misses"] == 0


@pytest.mark.parametrize("deleter", [0, 1], ids=["this worker", "another"])
def test_no_turn_waits_for_a_write_and_a_late_one_brings_nothing_back(workers, deleter):
    (saver, cache), (other, other_cache) = workers
    release = threading.Event()
    cache._queue()._sender.submit(release.wait, 30)
    talk(saver.attach(line(echo)), 2, words=lambda _: "secret")
    assert not release.is_set() and cache._queue()._waiting
    workers[deleter][0].delete_thread("t")
    assert not keys(other_cache)
    talk(other.attach(line(echo)), 1, words=lambda _: "public")
    release.set()
    cache.flush()
    stored = repr([cache._client.hgetall(key) for key in keys(other_cache)])
    assert "public" in stored and "secret" not in stored and saver.stats()["bytes"] == 0


def test_the_steps_of_a_run_that_stops_at_an_interrupt_reach_redis_by_themselves(workers, monkeypatch):
    monkeypatch.setattr(process, "SWEEP_SECONDS", 0.05)
    (saver, cache), (other, _) = workers
    saver.attach(line(ask)).invoke(say("ask"), thread())
    queue = cache._queue()
    servers.wait_until(lambda: not (queue._waiting or queue._in_flight), "the steps to be sent")
    assert read(other.attach(line(ask))) == ["ask"] and other.stats()["misses"] == 0


def test_an_active_threads_entry_does_not_expire(redis_cache):
    talk(app := InMemorySaver(mode="delta", cache=redis_cache).attach(line(echo)), 1)
    (key,) = keys(redis_cache)
    for use in (lambda: talk(app, 1, start=1), lambda: redis_cache.read(key.decode().partition(":")[2], [])):
        redis_cache._client.expire(key, 100)
        use()
        assert keys(redis_cache) == [key] and redis_cache._client.ttl(key) > 86_000


def test_writes_that_wait_for_redis_are_bounded(redis_cache, monkeypatch):
    monkeypatch.setattr(write_queue, "MAX_WAITING_BYTES", 2500)
    lease, release = redis_cache.read("t", []).lease, threading.Event()
    redis_cache._queue()._sender.submit(release.wait, 30)
    for name in "12345":
        redis_cache.write("t", {"a": {name: bytes(1000)}}, lease, ["a"] if name == "2" else [])
    release.set()
    assert set(redis_cache.read("t", ["a"]).groups["a"]) == {"2", "3"}


def test_redis_cluster(via):
    with servers.redis_cluster() as nodes:
        saver = InMemorySaver(mode="delta", cache=RedisCache(redis.RedisCluster.from_url(nodes[0].url)))
        app = via(saver.attach(line(echo)))
        for name in map(str, range(40)):
            assert talk(app, 2, name) == read(app, name)
        assert talk(app, 2, "long", words=lambda _: "long " * 40_000) == read(app, "long")
        assert (saver.stats()["hits"], saver.stats()["errors"]) == (82, 0)
        assert all(node.client.dbsize() for node in nodes)
        saver.prune(["long", *map(str, range(40))], strategy="delete")
        assert not any(node.client.dbsize() for node in nodes)


def test_around_another_saver_warm_equals_cold_after_a_late_write(backend, via):
    official, graph = OfficialMemory(), line(ask, state=delta_state(7))
    warm, cold = (
        via(graph.copy({"checkpointer": CachedHistorySaver(official, backend)})),
        graph.copy({"checkpointer": GatedSaver(official, mode="delta", cache=None)}),
    )
    assert talk(warm, 8) == read(warm)
    assert backend.stats()["compose_hits"] > backend.stats()["full_walks"]
    warm.invoke(say("ask"), thread())
    asked = warm.get_state(thread()).config
    warm.invoke(say("u2"), thread())
    head = warm.get_state(thread()).config
    before = read(warm, head)
    warm.invoke(Command(resume="late"), asked)
    assert read(warm, head) == read(cold, head) == before
    assert history(warm) == history(cold)
    GatedSaver(official, cache=backend).delete_thread("t")
    assert (keys(backend) if backend.name == "redis" else backend.stats()["bytes"]) in ([], 0)


def test_a_gate_around_one_of_our_savers_calls_it_and_keeps_its_own_cache_right():
    class Counting(InMemorySaver):
        def put_writes(self, config, writes, task_id, task_path=""):
            tasks.append(task_id)
            super().put_writes(config, writes, task_id, task_path)

    tasks, inner = [], Counting(mode="delta", cache=None)
    outer = GatedSaver(inner, mode="delta")
    parent = outer.put(thread(checkpoint_ns=""), empty_checkpoint(), {}, {})
    child = outer.put(parent, empty_checkpoint(), {}, {})
    for task in ("first", "second"):
        outer.put_writes(parent, [("notes", task)], task)
        warm, cold = (saver.get_delta_channel_history(config=child, channels=["notes"]) for saver in (outer, inner))
        assert warm == cold and len(warm["notes"]["writes"]) == len(tasks)
    assert tasks == ["first", "second"]
