"""Every private LangGraph name that we use. tests/test_upstream.py fails when one moves or changes."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar, cast

from langgraph._internal._config import patch_configurable, recast_checkpoint_ns
from langgraph._internal._constants import CONFIG_KEY_RUNTIME, CONFIG_KEY_TASK_ID, INTERRUPT, NULL_TASK_ID
from langgraph._internal._typing import MISSING
from langgraph.channels.base import BaseChannel
from langgraph.channels.binop import _get_overwrite
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint import base
from langgraph.checkpoint.base import DeltaChannelHistory
from langgraph.checkpoint.serde import jsonplus, types
from langgraph.graph import add_messages
from langgraph.pregel import Pregel, _loop, _messages, main
from langgraph.pregel._algo import task_path_str
from langgraph.pregel._checkpoint import channels_from_checkpoint
from langgraph.runtime import Runtime

__all__ = ["MISSING", "NULL_TASK_ID", "channels_from_checkpoint", "recast_checkpoint_ns"]

F = TypeVar("F", bound=Callable[..., Any])

DeltaSnapshot = types._DeltaSnapshot

if TYPE_CHECKING:
    Transcript = types._Transcript
    TranscriptEntry = types._TranscriptEntry
    TranscriptRef = types._TranscriptRef
    TranscriptWrite = types._TranscriptWrite
    TranscriptConflictError = base.TranscriptConflictError
else:
    # Where langgraph-checkpoint predates transcripts, these are classes that no value has.
    Transcript, TranscriptEntry, TranscriptRef, TranscriptWrite = (
        getattr(types, f"_Transcript{name}", type(name, (), {})) for name in ("", "Entry", "Ref", "Write")
    )
    TranscriptConflictError = getattr(base, "TranscriptConflictError", type("Conflict", (Exception,), {}))

# A number, so that a prune under a release without transcripts still sees which entries are in use.
EXT_TRANSCRIPT_REF = 8

_TASK_PATH = "__delta_task_path"
_NO_RUN = Runtime().stream_writer
_ENTER_LOOP, _AENTER_LOOP = _loop.SyncPregelLoop.__enter__.__code__, _loop.AsyncPregelLoop.__aenter__.__code__

MSGPACK_OPTIONS = jsonplus._option
msgpack_default = jsonplus._msgpack_default


def is_add_messages(reducer: object) -> bool:
    """Called with no messages, `add_messages` returns a partial of the function that it wraps."""
    return reducer is add_messages or (isinstance(reducer, partial) and reducer.func is cast(Any, add_messages)().func)


def is_transcript(channel: object) -> TypeGuard[BaseChannel[Any, Any, Any]]:
    """By name, since langgraph 1.2 has no such class."""
    return any(kind.__module__ == "langgraph.channels.transcript" for kind in type(channel).__mro__)


def is_overwrite(write: Any) -> bool:
    return _get_overwrite(write)[0]


def intercept_writes(kind: type) -> None:
    """Have LangGraph treat a write to a channel of this kind as one to its `full_channel()`, and then `prepare` it.

    Every write passes through `ensure_message_ids` before it is saved or applied. For a `DeltaChannel`, that rewrites
    any dict that looks like a message, and leaves a `(role, text)` tuple to be stored as a list. LangGraph has no
    setting or method to change this, so the function is wrapped. Other channels pass through as they are.
    """

    class AsInFullMode(Mapping[str, Any]):
        def __init__(self, channels: Mapping[str, Any]) -> None:
            self._channels = channels

        def __getitem__(self, name: str) -> Any:
            channel: Any = self._channels[name]
            return cast(Any, channel).full_channel() if isinstance(channel, kind) else channel

        def __iter__(self) -> Iterator[str]:
            return iter(self._channels)

        def __len__(self) -> int:
            return len(self._channels)

    def ensure_message_ids(channels: Mapping[str, Any], writes: Any, **options: Any) -> None:
        _messages.ensure_message_ids(AsInFullMode(channels), writes, **options)
        for place, (name, write) in enumerate(writes):
            if isinstance(channels.get(name), kind):
                writes[place] = name, channels[name].prepare(write)

    for caller in (_loop, main):
        vars(caller)["ensure_message_ids"] = ensure_message_ids


def with_signature(put_writes: F) -> F:
    """LangGraph inspects `put_writes` at the start of every run, and a ready signature is quicker to find."""
    vars(put_writes)["__signature__"] = inspect.signature(put_writes)
    return put_writes


def takes_task_path(put_writes: Callable[..., Any]) -> bool:
    return "task_path" in inspect.signature(put_writes).parameters


def replay(spec: BaseChannel[Any, Any, Any], history: DeltaChannelHistory) -> BaseChannel[Any, Any, Any]:
    """The channel as LangGraph rebuilds it from a history."""
    channel = spec.from_checkpoint(history.get("seed", MISSING))
    if isinstance(channel, DeltaChannel):
        channel.replay_writes(history["writes"])
    else:
        for _, _, write in history["writes"]:
            channel.update([write])
    return channel


def ext_hook(serde: jsonplus.JsonPlusSerializer) -> Callable[[int, bytes], Any] | None:
    """The serializer's decoder, with its allowlist; None if the caller gave it a decoder of their own."""
    return None if serde._custom_unpack_ext_hook else serde._unpack_ext_hook


def allowlist_name(serde: object) -> str:
    allowed = getattr(serde, "_allowed_msgpack_modules", None)
    return repr(sorted(allowed) if isinstance(allowed, set) else allowed)


def graph_allowlist(graph: Pregel[Any, Any, Any, Any]) -> set[tuple[str, ...]]:
    return graph._serde_allowlist or set()


def run_identity(config: Mapping[str, Any]) -> tuple[Any, Any] | None:
    """What tells one run from another in any copy of its config: an object that lives as long as it does, and a task.

    Each call of `stream` makes a new stream writer. A subgraph may share its caller's, but is run by a task of its own.
    """
    configurable = config.get("configurable") or {}
    writer = getattr(configurable.get(CONFIG_KEY_RUNTIME), "stream_writer", _NO_RUN)
    return None if writer is _NO_RUN else (writer, configurable.get(CONFIG_KEY_TASK_ID))


def _starting_loop() -> Any:
    """The loop of the run that is making its first read. None if that read was moved to another thread."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not _ENTER_LOOP and frame.f_code is not _AENTER_LOOP:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def at_end_of_run(callback: Callable[[], None]) -> None:
    """Call this during a run's first read. `callback` is called once the run has ended and stored all that it will.

    LangGraph tells a saver nothing, and a finished run stays in a reference cycle until it is collected.
    """
    if loop := _starting_loop():
        loop.stack.callback(callback)


def send_task_paths() -> None:
    """Call this during a run's first read. Its writes then come with their tasks' paths, which put them in order.

    LangGraph passes a path only to a `put_writes` that has a parameter of that name, and a wrapper's often has just
    `*args`. Through such a one, the path travels in the config.
    """
    if (loop := _starting_loop()) and not loop.checkpointer_put_writes_accepts_task_path:
        put_writes = loop.checkpointer_put_writes

        def with_path(config: Any, writes: Any, task_id: str, task_path: str = "") -> Any:
            return put_writes(patch_configurable(config, {_TASK_PATH: task_path}), writes, task_id)

        async def awith_path(*args: Any) -> None:
            await with_path(*args)

        loop.checkpointer_put_writes = awith_path if isinstance(loop, _loop.AsyncPregelLoop) else with_path
        loop.checkpointer_put_writes_accepts_task_path = True


def sent_task_path(config: Mapping[str, Any]) -> str:
    return cast(str, (config.get("configurable") or {}).get(_TASK_PATH, ""))


def update_path(place: int) -> str:
    """The task path of one of the updates that `bulk_update_state` applies together."""
    return task_path_str((INTERRUPT, place))


def is_input_task(task_id: str) -> bool:
    """Whether it stands for a `Command`, which has no path. `durability="exit"` keeps only the middle of the id."""
    return task_id[8:24] == NULL_TASK_ID[8:24]


def is_update_path(task_path: str) -> bool:
    """Whether `update_state` made the writes that have this path."""
    return task_path.startswith(f"~{INTERRUPT}")


def is_exit_task(task_id: str, step: int) -> bool:
    """Whether `durability="exit"` made this id up, for a write that it hung on a checkpoint at `step`."""
    return re.match(f"ffffffff-|{step + 1:08d}-|{step + 2:08d}-", task_id) is not None


def keep_index_between_steps(reducer: Any, indexed: Callable[[Any, Any, Any], tuple[Any, Any]]) -> None:
    """Have a `DeltaChannel` call `indexed` in place of `reducer`, and hand it back its last list and index."""

    def call(state: Any, writes: Any, kept: Any) -> tuple[Any, Any, set[int]]:
        return *indexed(state, writes, kept and kept[:2]), set()

    reducer._langgraph_indexed_delta_reducer = call


def starts_tasks(checkpoint: Mapping[str, Any]) -> bool:
    """Whether the checkpoint looks as if its run has more steps to take. It is a guess, fit only for timing."""
    return any(
        name.startswith(("branch:to:", "__start__", types.TASKS)) for name in checkpoint.get("updated_channels") or ()
    )
