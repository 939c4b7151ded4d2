"""`get_tuple` by id, which is also how LangGraph's plain walk over parents reads a history.

LangGraph's server, like many wrappers, forwards `get_tuple` but not `get_delta_channel_history`. LangGraph then reads a
history with one `get_tuple` for each ancestor. That gives the right answer, but slowly. So when the caller is that
walk, we name a parent that exists only for it, and that holds the whole history. No other caller is ever shown one.
"""

import json
import secrets
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, empty_checkpoint

from delta_savers.engine.engine import Keeper
from delta_savers.model.keys import Key, key_to_read
from delta_savers.model.marker import TWIN_OF
from delta_savers.model.plans import Plan
from delta_savers.savers import callers
from delta_savers.savers.gate import Gate

# Random, so that no id that a user sends is taken for one of these.
_PREFIX = f"history-{secrets.token_hex(8)}:"


def get_tuple(gate: Gate, keeper: Keeper, config: RunnableConfig) -> Plan[CheckpointTuple | None]:
    key = key_to_read(config)
    if key.id.startswith(_PREFIX):
        return (yield from _history_as_parent(gate, keeper, key))
    channels = callers.channels_being_walked() if key.id else None
    run = keeper.runs.find(config, key) if channels else None
    found = (run and run.read_again(key)) or (yield from gate.get_tuple(keeper, config))
    if found and channels and found.parent_config:
        parent_id = _PREFIX + json.dumps([key.id, list(channels), found.metadata], default=str)
        return found._replace(parent_config=key.at(parent_id).config())
    # A state's `parent_config` may name a twin, which lacks its original's tasks, interrupts and subgraph calls.
    if found and (original := found.metadata.get(TWIN_OF)) and callers.graph_was_given(config):
        configurable = {**config["configurable"], "checkpoint_id": original}
        return (yield from gate.get_tuple(keeper, {**config, "configurable": configurable}))
    return found


def _history_as_parent(gate: Gate, keeper: Keeper, key: Key) -> Plan[CheckpointTuple]:
    """It has its child's metadata, since a wrapper may hide a checkpoint that does not show whose it is."""
    child_id, channels, metadata = json.loads(key.id.removeprefix(_PREFIX))
    histories = yield from gate.get_history(keeper, key.at(child_id).config(), channels)
    checkpoint = empty_checkpoint()
    checkpoint["channel_values"] = {channel: found["seed"] for channel, found in histories.items() if "seed" in found}
    writes: list[Any] = [write for found in histories.values() for write in found["writes"]]
    return CheckpointTuple(key.config(), checkpoint, metadata, None, writes)
