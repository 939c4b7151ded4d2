"""Parallel writes keep their order through a `put_writes` to which LangGraph would pass no task path."""

import operator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import StateUpdate

from delta_savers import InMemorySaver, UnsupportedError
from tests.support.graphs import thread
from tests.support.wrappers import Forwarding

NAMES = list("abcdefgh")


class Notes(TypedDict):
    notes: Annotated[list, operator.add]


def fan_out(saver, wrapper):
    builder = StateGraph(Notes)
    for name in NAMES:
        builder.add_node(name, lambda _, name=name: {"notes": [name]}).add_edge(START, name)
    return saver.attach(builder.compile(), ["notes"]).copy({"checkpointer": wrapper})


def without_paths(saver):
    async def aput_writes(config, writes, task_id):
        await saver.aput_writes(config, writes, task_id)

    wrapper = Forwarding(saver)
    wrapper.put_writes, wrapper.aput_writes = lambda *args, **kwargs: saver.put_writes(*args, **kwargs), aput_writes
    return wrapper


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_parallel_nodes_and_updates_keep_their_order(db, via, durability):
    saver = db.open(snapshot_frequency=50)
    app = via(fan_out(saver, without_paths(saver)))
    for _ in range(2):
        app.invoke({"notes": []}, thread(), durability=durability)
    app.bulk_update_state(thread(), [[StateUpdate({"notes": [name]}, name) for name in NAMES]])
    assert fan_out(saver, db.open()).get_state(thread()).values["notes"] == NAMES * 3


def test_a_subclass_that_takes_any_arguments():
    class Logged(InMemorySaver):
        def put_writes(self, *args, **kwargs):
            return super().put_writes(*args, **kwargs)

    app = fan_out(saver := Logged(mode="delta"), saver)
    assert app.invoke({"notes": []}, thread()) == app.get_state(thread()).values == {"notes": NAMES}


def test_a_run_whose_paths_cannot_be_had_is_refused():
    wrapper = without_paths(saver := InMemorySaver(mode="delta"))
    with ThreadPoolExecutor() as pool:
        wrapper.get_tuple = lambda config: pool.submit(saver.get_tuple, config).result()
        with pytest.raises(UnsupportedError, match="task_path"):
            fan_out(saver, wrapper).invoke({"notes": []}, thread())
    assert all(found.metadata["step"] < 1 for found in saver.list(thread()))
