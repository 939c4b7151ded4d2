"""Lifecycle around another saver: its own method where that is safe for the thread, else a refusal."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from delta_savers._plans import Plan, listing
from delta_savers.errors import ThreadConflictError, UnsupportedError
from delta_savers.mode.marker import Mode, counted, is_delta

Saver = BaseCheckpointSaver[Any]

_OPTIONAL = ("prune", "copy_thread", "delete_for_runs")


class _Facts(NamedTuple):
    thread_id: str
    key: tuple[str, str]
    parent: tuple[str, str] | None
    run_id: object
    delta: bool
    replays: bool


def _facts(found: CheckpointTuple) -> _Facts:
    at, checkpoint = found.config["configurable"], found.checkpoint
    absent = checkpoint["channel_versions"].keys() - checkpoint["channel_values"].keys()
    ns, counters = at.get("checkpoint_ns", ""), counted(found.metadata)
    return _Facts(
        str(at["thread_id"]),
        (ns, at["checkpoint_id"]),
        (ns, found.parent_config["configurable"]["checkpoint_id"]) if found.parent_config else None,
        found.metadata.get("run_id"),
        is_delta(found.metadata, checkpoint["channel_values"]),
        not absent.isdisjoint(counters),
    )


def _thread(saver: Saver, thread_id: str) -> Plan[list[_Facts]]:
    facts: list[_Facts] = yield listing(saver, _facts, {"configurable": {"thread_id": thread_id}})
    return facts


def _has(saver: type, name: str) -> bool:
    return any(getattr(saver, twin) is not getattr(BaseCheckpointSaver, twin) for twin in (name, f"a{name}"))


def unsupported(saver: Saver, name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{type(saver).__name__} has no {name}. Open the same database with delta_savers.open_saver to use it."
    )


def require(saver: Saver, name: str) -> None:
    if not _has(type(saver), name):
        raise unsupported(saver, name)


def thread_mode(saver: Saver, thread_id: str) -> Plan[Mode | None]:
    facts = yield from _thread(saver, thread_id)
    return ("delta" if any(found.delta for found in facts) else "full") if facts else None


def check_prune(saver: Saver, thread_id: str) -> Plan[None]:
    if any(found.replays for found in (yield from _thread(saver, thread_id))):
        raise UnsupportedError(
            f"Thread {thread_id}: {type(saver).__name__}.prune is not known to keep what a delta thread needs. "
            "Open the same database with delta_savers.open_saver to prune it."
        )


def threads_of_runs(saver: Saver, run_ids: Sequence[str]) -> Plan[set[str]]:
    """The threads that deleting these runs would change. Refuses if it would break one."""
    threads: set[str] = set()
    for run_id in run_ids:
        threads.update(found.thread_id for found in (yield listing(saver, _facts, None, filter={"run_id": run_id})))
    for thread_id in threads:
        facts = yield from _thread(saver, thread_id)
        doomed = {found.key for found in facts if found.run_id in run_ids}
        if any(found.replays and found.parent in doomed and found.key not in doomed for found in facts):
            raise ThreadConflictError(thread_id, "a later checkpoint is built on a run that would be deleted.")
    return threads


class _Absent:
    """A method that the class seems not to override, and that an instance still has, to refuse by name."""

    def __init__(self, owner: type, name: str) -> None:
        self._inherited, self._ours = getattr(BaseCheckpointSaver, name), getattr(owner, name)

    def __get__(self, instance: object, owner: type) -> Any:
        return self._inherited if instance is None else self._ours.__get__(instance, owner)


@cache
def with_capabilities_of(inner: Any, wrapper: Any) -> Any:
    """LangGraph tells what a saver can do from its class, so a wrapper's must not claim more than its inner's."""
    lacking = [twin for name in _OPTIONAL if not _has(inner, name) for twin in (name, f"a{name}")]
    members = {"__module__": wrapper.__module__, **{name: _Absent(wrapper, name) for name in lacking}}
    return type(wrapper)(wrapper.__name__, (wrapper,), members) if lacking else wrapper
