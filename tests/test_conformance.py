"""LangGraph's own suite, on every store and wrapper."""

import aiosqlite
import pytest
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver as OfficialAsyncPostgres
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver as OfficialAsyncSqlite

from delta_savers import CachedHistorySaver, GatedSaver, MemoryCache

BASE = {"put", "put_writes", "get_tuple", "list", "delete_thread"}
EVERYTHING = BASE | {"prune", "copy_thread", "delete_for_runs"}
WRAPPERS = {
    "gate-full": GatedSaver,
    "gate-delta": lambda inner: GatedSaver(inner, mode="delta"),
    "cache": lambda inner: CachedHistorySaver(inner, MemoryCache()),
}


async def passed(saver):
    async def factory():
        yield saver

    results = (await validate(checkpointer_test(name="saver")(factory))).results
    assert [failure for result in results.values() for failure in result.failures] == []
    return {name for name, result in results.items() if result.passed}


@pytest.mark.parametrize("mode", ["full", "delta"])
async def test_stores_have_every_capability(db, mode):
    assert await passed(db.open(mode)) == EVERYTHING


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
async def test_wrappers_claim_only_what_they_can_do(wrap, new_database):
    assert await passed(wrap(OfficialMemory())) == BASE
    async with aiosqlite.connect(":memory:") as connection:
        assert await passed(wrap(OfficialAsyncSqlite(connection))) == EVERYTHING
        assert await passed(wrap(type("Subclass", (OfficialAsyncSqlite,), {})(connection))) == BASE
    async with OfficialAsyncPostgres.from_conn_string(new_database("postgres").address) as official:
        await official.setup()
        assert await passed(wrap(official)) == EVERYTHING
    assert len(await passed(wrap(new_database("sqlite").open("full")))) == 8
