"""A shortcut for LangGraph's plain walk over parents.

LangGraph's server, like many wrappers, forwards `get_tuple` but not `get_delta_channel_history`. LangGraph then reads a
history with one `get_tuple` for each ancestor. That gives the right answer, but slowly. So when the caller is that
walk, we name a parent that exists only for it, and that holds the whole history. No other caller is ever shown one.
"""

import inspect
import json
from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, empty_checkpoint

from delta_savers.engine.engine import Histories
from delta_savers.model.keys import key_to_read

_PREFIX = "history-of:"
_WALKS = (BaseCheckpointSaver.get_delta_channel_history, BaseCheckpointSaver.aget_delta_channel_history)
_WALK_CODE = {walk.__name__: walk.__code__ for walk in _WALKS}
# Enough for several wrappers, with their decorators.
_MAX_FRAMES = 24


def offer(found: CheckpointTuple) -> CheckpointTuple:
    """`found`, with its history for a parent if the plain walk is what asked for it."""
    if not found.parent_config or (channels := _channels_being_walked()) is None:
        return found
    key = key_to_read(found.config)
    return found._replace(parent_config=key.at(_PREFIX + json.dumps([key.id, *channels])).config())


def requested(config: RunnableConfig) -> tuple[RunnableConfig, list[str]] | None:
    """The checkpoint and channels whose history `config` names, if it names one."""
    checkpoint_id = (config.get("configurable") or {}).get("checkpoint_id")
    if not (isinstance(checkpoint_id, str) and checkpoint_id.startswith(_PREFIX)):
        return None
    checkpoint_id, *channels = json.loads(checkpoint_id.removeprefix(_PREFIX))
    return key_to_read(config).at(checkpoint_id).config(), channels


def as_parent(config: RunnableConfig, histories: Histories) -> CheckpointTuple:
    checkpoint = empty_checkpoint()
    checkpoint["channel_values"] = {channel: found["seed"] for channel, found in histories.items() if "seed" in found}
    writes: list[Any] = [write for found in histories.values() for write in found["writes"]]
    return CheckpointTuple(config, checkpoint, {}, None, writes)


def _channels_being_walked() -> Sequence[str] | None:
    """The walk passes nothing that would tell its calls from a user's, so it is recognised on the stack."""
    frame = inspect.currentframe()
    for _ in range(_MAX_FRAMES):
        if frame is None:
            break
        if walk := _WALK_CODE.get(frame.f_code.co_name):
            return frame.f_locals.get("channels") if frame.f_code is walk else None
        frame = frame.f_back
    return None
