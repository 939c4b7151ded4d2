"""Operations around someone else's saver: its own method where that is safe for the thread, else a refusal."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from delta_savers.lifecycle.operations import checked_ids, checkpoints_to_keep
from delta_savers.model.errors import ThreadConflictError, UnsupportedError
from delta_savers.model.limits import checked_text
from delta_savers.model.marker import Mode, counted, is_delta
from delta_savers.model.plans import Plan, call_method, shielded
from delta_savers.savers.foreign import Foreign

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


def _list(foreign: Foreign, config: RunnableConfig | None, **criteria: Any) -> Plan[list[_Facts]]:
    async def awaiting() -> list[_Facts]:
        return [_facts(found) async for found in foreign.alist(config, **criteria)]

    facts: list[_Facts] = yield lambda: list(map(_facts, foreign.list(config, **criteria))), awaiting, ()
    return facts


def _thread(foreign: Foreign, thread_id: str) -> Plan[list[_Facts]]:
    return _list(foreign, {"configurable": {"thread_id": thread_id}})


def _has(saver: type, name: str) -> bool:
    return any(getattr(saver, twin) is not getattr(BaseCheckpointSaver, twin) for twin in (name, f"a{name}"))


def _unsupported(foreign: Foreign, name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{type(foreign.inner).__name__} has no {name}. Open the same database with delta_savers.open_saver to use it."
    )


def _require(foreign: Foreign, name: str) -> None:
    if not _has(type(foreign.inner), name):
        raise _unsupported(foreign, name)


def _change(foreign: Foreign, thread_ids: Iterable[str], name: str, *args: Any) -> Plan[None]:
    """Call the inner saver's method, and purge the threads even if it fails or the caller is cancelled."""

    def change_and_purge() -> Plan[None]:
        try:
            yield from call_method(foreign.inner, name, *args)
        finally:
            for thread_id in thread_ids:
                yield from foreign.forget(thread_id)

    return shielded(change_and_purge())


def thread_mode(foreign: Foreign, thread_id: str) -> Plan[Mode | None]:
    facts = yield from _thread(foreign, checked_text("thread_id", thread_id))
    return ("delta" if any(found.delta for found in facts) else "full") if facts else None


def delete_thread(foreign: Foreign, thread_id: str) -> Plan[None]:
    thread_id = checked_text("thread_id", thread_id)
    return _change(foreign, [thread_id], "delete_thread", thread_id)


def prune(
    foreign: Foreign, thread_ids: Sequence[str], strategy: str, keep_last: int | None, dry_run: bool
) -> Plan[None]:
    thread_ids, keep = checked_ids("thread_id", thread_ids), checkpoints_to_keep(strategy, keep_last)
    if keep > 1 or dry_run:
        raise _unsupported(foreign, "prune with keep_last or dry_run")
    if not keep:
        for thread_id in thread_ids:
            yield from delete_thread(foreign, thread_id)
        return
    _require(foreign, "prune")
    for thread_id in thread_ids:
        if any(found.replays for found in (yield from _thread(foreign, thread_id))):
            raise UnsupportedError(
                f"Thread {thread_id}: {type(foreign.inner).__name__}.prune is not known to keep what a delta thread "
                "needs. Open the same database with delta_savers.open_saver to prune it."
            )
    yield from _change(foreign, thread_ids, "prune", thread_ids)


def copy_thread(foreign: Foreign, source_thread_id: str, target_thread_id: str) -> Plan[None]:
    _require(foreign, "copy_thread")
    source, target = checked_ids("thread_id", [source_thread_id, target_thread_id])
    return _change(foreign, [target], "copy_thread", source, target)


def delete_for_runs(foreign: Foreign, run_ids: Sequence[str]) -> Plan[None]:
    _require(foreign, "delete_for_runs")
    run_ids, thread_ids = checked_ids("run_id", run_ids), set[str]()
    for run_id in run_ids:
        thread_ids.update(found.thread_id for found in (yield from _list(foreign, None, filter={"run_id": run_id})))
    for thread_id in thread_ids:
        facts = yield from _thread(foreign, thread_id)
        doomed = {found.key for found in facts if found.run_id in run_ids}
        if any(found.replays and found.parent in doomed and found.key not in doomed for found in facts):
            raise ThreadConflictError(thread_id, "a later checkpoint is built on a run that would be deleted.")
    yield from _change(foreign, thread_ids, "delete_for_runs", run_ids)


BY_NAME: dict[str, Callable[..., Plan[Any]]] = {
    function.__name__: function for function in (thread_mode, delete_thread, prune, copy_thread, delete_for_runs)
}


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
    members = {name: _Absent(wrapper, name) for name in lacking}
    members |= {"__module__": wrapper.__module__, "__doc__": wrapper.__doc__}
    return type(wrapper)(wrapper.__name__, (wrapper,), members) if lacking else wrapper
