"""Real agents with real tools, for many turns, resumed by a new process."""

from functools import cache as once

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver as OfficialSqlite

from benchmarks.workloads import WORKLOADS, fingerprint
from tests.conftest import LONG
from tests.support import workers
from tests.support.graphs import thread

TURNS = 200 if LONG else 14


def converse(app, workload, turns):
    for turn in turns:
        state = app.invoke(WORKLOADS[workload].input(turn), thread())
    return fingerprint(state)


@once
def expected(workload):
    """Not the official memory saver, which has no lock and now and then loses the write of a parallel task."""
    with OfficialSqlite.from_conn_string(":memory:") as official:
        app = WORKLOADS[workload].build(None).copy({"checkpointer": official})
        return [converse(app, workload, range(TURNS)), converse(app, workload, [TURNS])]


@pytest.mark.timeout(0 if LONG else 300)
@pytest.mark.parametrize("workload", ["create_agent", "deep_agent"])
@pytest.mark.parametrize("cache_kind", [None, "memory", "redis"])
def test_an_agent_gives_the_official_savers_answers(db, workload, cache_kind, redis_url):
    cache = redis_url if cache_kind == "redis" else cache_kind
    saver = db.open(cache=cache)
    assert converse(saver.attach(WORKLOADS[workload].build(None)), workload, range(TURNS)) == expected(workload)[0]
    assert saver.stats()["full_walks"] == 0
    if db.kind == "memory":
        restarted = db.open(cache=cache).attach(WORKLOADS[workload].build(None))
        assert converse(restarted, workload, [TURNS]) == expected(workload)[1]
    else:
        _, pipe = workers.start(workers.resume_agent, db, workload, cache, TURNS)
        assert workers.received(pipe) == expected(workload)
    assert saver.verify() == []
    saver.delete_thread("t")
