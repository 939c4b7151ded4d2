"""What we assume of LangGraph beyond its public names. A failure here means that it has changed."""

import re
from pathlib import Path
from typing import Annotated, TypedDict

import aiosqlite
import langgraph.pregel
import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import add_messages

from delta_savers import delta_messages
from delta_savers.codec.messages import SHAPES
from delta_savers.model import upstream
from tests.support.graphs import delta_state, echo, line, say, talk, thread

ROOT = Path(__file__).parent.parent


def test_private_names_are_imported_in_one_module():
    private = re.compile(r"^\s*from langgraph\S*(\._|.* import .*\b_\w)", re.MULTILINE)
    assert [path.name for path in (ROOT / "savers").rglob("*.py") if private.search(path.read_text())] == [
        "upstream.py"
    ]


def test_the_private_names_mean_what_we_think():
    assert upstream.is_add_messages(add_messages) and upstream.is_add_messages(add_messages(format=None))
    assert upstream.recast_checkpoint_ns("a:1|b:2") == "a|b"
    assert upstream.ext_hook(JsonPlusSerializer()) and not upstream.ext_hook(
        JsonPlusSerializer(__unpack_ext_hook__=max)
    )
    strict = JsonPlusSerializer(allowed_msgpack_modules=[("a", "B")])
    assert upstream.allowlist_name(strict) == "[('a', 'B')]"
    assert upstream.graph_allowlist(line(echo)) == set()
    assert set(SHAPES) == {AIMessage, HumanMessage, SystemMessage, ToolMessage}


@pytest.mark.skipif(not hasattr(DeltaChannel, "_idx"), reason="langgraph 1.2 keeps no index")
def test_a_delta_channel_keeps_our_index_between_steps():
    channel = delta_messages().from_checkpoint([])
    channel.update([HumanMessage("a", id="a")])
    assert channel._idx.index == {"a": 0}


def test_every_caller_gives_ids_through_our_wrapper():
    package = Path(langgraph.pregel.__file__).parent.parent
    callers = {
        path for path in package.rglob("*.py") if re.search(r"(?<!def )\bensure_message_ids\(", path.read_text())
    }
    assert callers == {package / "pregel" / "_loop.py", package / "pregel" / "main.py"}


def test_other_delta_channels_are_left_to_langgraph():
    channel = DeltaChannel(lambda state, writes: [*state, *writes])
    app = line(lambda _: {"x": {"role": "user"}}, state=TypedDict("Bare", {"x": Annotated[list, channel]}))
    assert app.invoke({})["x"][0].keys() == {"role", "id"}


def test_exit_durability_makes_up_its_task_ids():
    saver = InMemorySaver()
    app = line(echo, state=delta_state(50), checkpointer=saver)
    for durability in ("sync", "exit"):
        talk(app, 2, durability, durability=durability)
        found = {
            upstream.is_exit_task(w[0], t.metadata["step"])
            for t in saver.list(thread(durability))
            for w in t.pending_writes
        }
        assert found == {durability == "exit"}


def test_each_run_has_an_identity_and_each_update_one_list_of_tags():
    seen = []

    class Spy(InMemorySaver):
        def get_tuple(self, config):
            seen.append(config)
            return super().get_tuple(config)

        def put(self, config, *args):
            seen.append(config)
            return super().put(config, *args)

        def put_writes(self, config, *args):
            seen.append(config)
            return super().put_writes(config, *args)

    app, config = line(line(echo), checkpointer=Spy()), {**thread(), "metadata": {"shared": 1}}
    app.invoke(say("a"), config)
    app.invoke(say("b"), config, durability="exit")
    app.update_state(config, say("c"))
    identities = list(map(upstream.run_identity, seen))
    # Two runs, and the subgraph in each.
    assert len(set(identities) - {None}) == 4
    update = [config for config, identity in zip(seen, identities, strict=True) if identity is None]
    assert len(update) == 3 and len({id(config["tags"]) for config in update}) == 1


async def test_aiosqlite_runs_a_function_on_its_own_thread():
    connection = aiosqlite.connect(":memory:")
    assert connection._running and connection._connection is None
    async with connection:
        assert await connection._execute(lambda raw: raw.execute("SELECT 7").fetchall(), connection._connection) == [
            (7,)
        ]
    assert not connection._running
