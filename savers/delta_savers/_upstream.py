"""Every private LangGraph name that we use. tests/test_upstream.py fails when one moves or changes."""

import re
from collections.abc import Callable
from typing import Any

from langgraph._internal._config import recast_checkpoint_ns
from langgraph._internal._constants import NULL_TASK_ID
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.types import _DeltaSnapshot, _Transcript, _TranscriptRef, _TranscriptWrite
from langgraph.pregel import Pregel
from langgraph.pregel._checkpoint import _replay, channels_from_checkpoint, put_writes_accepts_task_path
from langgraph.pregel._messages import _is_add_messages

__all__ = ["NULL_TASK_ID", "channels_from_checkpoint", "recast_checkpoint_ns"]

DeltaSnapshot = _DeltaSnapshot
Transcript = _Transcript
TranscriptRef = _TranscriptRef
TranscriptWrite = _TranscriptWrite

MSGPACK_OPTIONS = jsonplus._option
msgpack_default = jsonplus._msgpack_default
is_add_messages = _is_add_messages
takes_task_path = put_writes_accepts_task_path
replay = _replay


def ext_hook(serde: jsonplus.JsonPlusSerializer) -> Callable[[int, bytes], Any] | None:
    """The serializer's decoder, with its allowlist; None if the caller gave it a decoder of their own."""
    return None if serde._custom_unpack_ext_hook else serde._unpack_ext_hook


def allowlist_name(serde: object) -> str:
    allowed = getattr(serde, "_allowed_msgpack_modules", None)
    return repr(sorted(allowed) if isinstance(allowed, set) else allowed)


def graph_allowlist(graph: Pregel[Any, Any, Any, Any]) -> set[tuple[str, ...]]:
    return graph._serde_allowlist or set()


def is_exit_task(task_id: str, step: int) -> bool:
    """Whether `durability="exit"` made this id up, for a write that it hung on a checkpoint at `step`."""
    return re.match(f"ffffffff-|{step + 1:08d}-|{step + 2:08d}-", task_id) is not None


def keep_index_between_steps(reducer: Any, indexed: Callable[[Any, Any, Any], tuple[Any, Any]]) -> None:
    """Have a `DeltaChannel` call `indexed` in place of `reducer`, and hand it back its last list and index."""

    def call(state: Any, writes: Any, kept: Any) -> tuple[Any, Any, set[int]]:
        return *indexed(state, writes, kept and kept[:2]), set()

    reducer._langgraph_indexed_delta_reducer = call
