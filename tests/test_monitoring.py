"""Spans, metrics and health checks."""

import asyncio
import copy
import sqlite3
import threading
from contextlib import closing

import pytest
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry

from delta_savers import (
    CheckpointModeMismatchError,
    GatedSaver,
    InMemorySaver,
    InputError,
    PostgresSaver,
    StorageError,
    telemetry,
)
from delta_savers.prometheus import SaverCollector
from tests.support.connections import CONNECTIONS
from tests.support.databases import internals
from tests.support.graphs import echo, line, long_text, read, say, talk, thread
from tests.support.servers import Postgres, Redis, wait_until


@pytest.fixture
def traced(monkeypatch):
    """A tracer, and a function that gives the saver's finished spans. A real provider can be set only once."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    monkeypatch.setattr(telemetry, "_tracer", provider.get_tracer("delta_savers"))
    return provider.get_tracer("app"), lambda: [s for s in exporter.get_finished_spans() if s.name != "request"]


def metrics(saver):
    (registry := CollectorRegistry()).register(SaverCollector(saver))
    return lambda name, **labels: registry.get_sample_value(f"delta_savers_{name}", labels)


@pytest.mark.parametrize("kind", ["memory", "sqlite", "postgres", "wrapped"])
def test_each_call_is_a_span_of_the_request_with_no_content(kind, new_database, via, traced):
    tracer, spans = traced
    saver = GatedSaver(OfficialMemory(), mode="delta") if kind == "wrapped" else new_database(kind).open()
    app, config = via(saver.attach(line(echo))), {**thread("secret"), "metadata": {"user": "secret"}}
    with tracer.start_as_current_span("request") as request:
        for _ in range(2):
            app.invoke(say("secret"), config)
        assert len(list(via(saver).list(config))) == 6
        with pytest.raises(InputError):
            via(saver).delete_thread("secret\0")
        via(saver).delete_thread("secret")
    names = [span.name.removeprefix("checkpoint.") for span in spans()]
    assert set(names) == {"get_tuple", "get_delta_channel_history", "put", "put_writes", "list", "delete_thread"}
    assert (names.count("put"), names.count("list")) == (6, 1)
    assert {span.parent.span_id for span in spans()} == {request.get_span_context().span_id}
    assert not any("secret" in span.to_json() for span in spans())


def test_a_failed_call_shows_only_the_class_of_its_error(new_database, via, traced):
    sqlite = new_database("sqlite")
    talk(sqlite.open().attach(line(echo)), 1, "secret")
    with pytest.raises(CheckpointModeMismatchError, match="secret"):
        list(via(sqlite.open("full")).list(thread("secret")))
    failed = traced[1]()[-1]
    assert (failed.status.status_code, failed.events) == (trace.StatusCode.ERROR, ())
    assert failed.attributes["error.type"] == "CheckpointModeMismatchError" and "secret" not in failed.to_json()


async def test_a_listing_left_early_and_a_cancelled_call_end_their_spans(new_database, traced, caplog):
    tracer, spans = traced
    saver = new_database("sqlite").open()
    talk(saver.attach(line(echo)), 1)
    with tracer.start_as_current_span("request") as request:
        with closing(saver.list(thread())) as listing:
            next(listing)
            assert trace.get_current_span() is request
        task = asyncio.create_task(saver.aget_tuple(thread()))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
    assert [(s.name, s.status.is_ok) for s in spans()[-2:]] == [("checkpoint.list", 1), ("checkpoint.get_tuple", 1)]
    assert "Failed to detach" not in caplog.text


def test_a_call_that_nobody_watches_is_not_wrapped():
    saver, plan = InMemorySaver(), iter(())
    assert saver._monitor.call("put", plan) is plan
    SaverCollector(saver)
    assert saver._monitor.call("put", plan) is not plan
    assert copy.deepcopy(saver)._monitor.call("put", plan) is plan


def test_metrics_count_calls_commits_bytes_and_errors(db):
    value = metrics(saver := db.open())
    talk(saver.attach(line(echo)), 3, words=long_text, durability="sync")
    assert (value("call_seconds_count", call="put"), value("call_seconds_count", call="put_writes")) == (9, 6)
    assert value("call_seconds_sum", call="put") > 0 and 9 <= value("commits_total") <= 15
    held = next(saver.threads(sizes=True)).bytes
    assert held / 2 < value("written_bytes_total") < 3 * held
    commits = value("commits_total")
    with pytest.raises(InputError):
        saver.delete_thread("\0")
    saver.delete_thread("t")
    assert value("errors_total", call="delete_thread", kind="InputError") == 1
    assert value("commits_total") == commits + 1


def test_waiting_for_a_locked_file_counts_as_retries(new_database):
    sqlite = new_database("sqlite")
    value = metrics(saver := sqlite.open())
    with closing(sqlite3.connect(sqlite.address)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert value("retries_total") == 0
        (turn := threading.Thread(target=talk, args=(saver.attach(line(echo)), 1))).start()
        wait_until(lambda: value("retries_total"), "a retry")
    turn.join()
    assert read(saver.attach(line(echo))) == ["0", "re:0"]


@pytest.mark.parametrize("connection", CONNECTIONS["postgres"])
def test_metrics_show_any_pool(new_database, connection):
    value = metrics(saver := new_database("postgres", connection=connection).open())
    saver.health()
    assert value("pool_max_connections") == {"address": 10, "pool": 4, "async pool": 4}.get(connection)
    if connection == "address":
        with internals(saver).store._driver.borrow(internals(saver).store.deadline()):
            assert value("pool_connections") > value("pool_idle_connections")
        saver.close()
        assert value("pool_connections") == 0


def test_health_on_every_store_and_wrapper(db, via):
    saver = db.open()
    for each in (saver, GatedSaver(saver, cache=None), GatedSaver(db.official())):
        report = via(each).health()
        assert report["database"]["ok"] and report["cache"]["ok"] and report["database"]["seconds"] > 0
    assert db.open(cache=None).health()["cache"] is None and not db.dump()


def test_health_asks_the_servers_each_time(monkeypatch):
    monkeypatch.setattr("delta_savers.savers.health._SECONDS", 0.5)
    with Postgres() as postgres, Redis() as redis, PostgresSaver(postgres.url, cache=redis.url) as saver:
        value = metrics(saver)
        assert saver.health()["cache"]["ok"]
        redis.stop()
        assert not saver.health()["cache"]["ok"]
        redis.start()
        assert saver.health()["cache"]["ok"]
        postgres.stop()
        with pytest.raises(StorageError, match=r"gave no answer in 0\.5 s"):
            saver.health()
        assert value("errors_total", call="health", kind="StorageError") == 1 and value("retries_total")


def test_a_wrapped_saver_that_fails_is_a_storage_error():
    class Failing(OfficialMemory):
        def get_tuple(self, config):
            raise ConnectionError

    with pytest.raises(StorageError, match="ConnectionError"):
        GatedSaver(Failing()).health()
