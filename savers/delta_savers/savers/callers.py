"""Which part of LangGraph is calling `get_tuple`. It passes nothing that would tell, so the stack is consulted."""

import inspect
from collections.abc import Iterator, Sequence
from types import FrameType

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel

from delta_savers.model.keys import key_to_read
from delta_savers.model.upstream import run_identity

_WALKS = (BaseCheckpointSaver.get_delta_channel_history, BaseCheckpointSaver.aget_delta_channel_history)
_WALK_CODE = {walk.__name__: walk.__code__ for walk in _WALKS}
# Enough for several wrappers, with their decorators.
_MAX_FRAMES = 24


def channels_being_walked() -> Sequence[str] | None:
    """The channels, if the caller is LangGraph's plain walk over parents."""
    for frame in _frames():
        if walk := _WALK_CODE.get(frame.f_code.co_name):
            return frame.f_locals.get("channels") if frame.f_code is walk else None
    return None


def graph_was_given(config: RunnableConfig) -> bool:
    """Whether a run, `get_state` or `update_state` starts from this checkpoint. A walk only passes through."""
    if run_identity(config):
        return True
    in_graph = (frame for frame in _frames() if frame.f_globals.get("__name__") == Pregel.__module__)
    given = next((frame.f_locals.get("config") for frame in in_graph), None)
    return bool(given and given.get("configurable", {}).get("checkpoint_id") == key_to_read(config).id)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    for _ in range(_MAX_FRAMES):
        if frame is None or (frame := frame.f_back) is None:
            return
        yield frame
