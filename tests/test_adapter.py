"""Reading history through a saver that forwards only what the adapter in LangGraph's server does."""

import pytest
from langgraph.checkpoint.base import BaseCheckpointSaver

from tests.support.graphs import Awaited, contents, echo, line, read, say, talk, thread
from tests.support.wrappers import Forwarding
from tests.test_cost import calls

__all__ = ["calls"]


def behind_adapter(saver):
    return Awaited(saver.attach(line(echo)).copy({"checkpointer": Forwarding(saver)}))


@pytest.mark.parametrize("frequency", [10, 1000])
def test_a_history_read_is_at_most_two_queries_at_any_cadence(shared, frequency, calls):
    said = talk(shared.open(snapshot_frequency=frequency).attach(line(echo)), 14)
    saver = shared.open(snapshot_frequency=frequency)
    adapter, head = Awaited(Forwarding(saver)), saver.get_tuple(thread()).config
    expected = shared.official().get_delta_channel_history(config=head, channels=["messages"])
    assert len(expected["messages"]["writes"]) == len(said) % frequency
    for queries, hits in [(2, 0), (1, 1)]:
        calls.clear()
        assert adapter.get_delta_channel_history(config=head, channels=["messages"]) == expected
        assert calls == {"read": queries} and saver.stats()["hits"] == hits


def test_a_turn_reads_the_database_once(shared, calls):
    app = behind_adapter(saver := shared.open(snapshot_frequency=50))
    talk(app, 2)
    calls.clear()
    said = talk(app, 3, start=2, durability="sync")
    assert calls["read"] == 3 and saver.stats()["hits"] == 4 and read(app) == said


def test_a_wrapper_that_checks_each_checkpoints_owner_gets_the_whole_history(shared):
    saver = shared.open(snapshot_frequency=50)
    owned = Forwarding(saver)
    owned.get_tuple = lambda config: (
        (found := saver.get_tuple(config)) and (found if "user" in found.metadata else None)
    )
    app = saver.attach(line(echo)).copy({"checkpointer": owned}).with_config(metadata={"user": "u"})
    assert talk(app, 3) == read(app)


def test_a_wrapper_that_keeps_what_it_has_read_gives_right_states(shared):
    saver, kept = shared.open(snapshot_frequency=50), {}

    class Keeping(BaseCheckpointSaver):
        put, put_writes, get_next_version = saver.put, saver.put_writes, saver.get_next_version

        def get_tuple(self, config):
            if name := config["configurable"].get("checkpoint_id"):
                return kept.get(name) or kept.setdefault(name, saver.get_tuple(config))
            return saver.get_tuple(config)

    app = saver.attach(line(echo)).copy({"checkpointer": Keeping()})
    said = talk(app, 1)
    app.update_state(thread(), {"topic": "kept"})
    old = saver.get_tuple(thread()).config
    assert contents(app.invoke(say("more"), thread())) == [*said, "more", "re:more"]
    assert read(app, old) == said and app.get_state(old).values["topic"] == "kept"
