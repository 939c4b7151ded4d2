"""Deleting some of a thread's checkpoints, so that the rest read as before."""

import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from langgraph.channels.base import BaseChannel
from langgraph.checkpoint.serde.types import TASKS

from delta_savers.codec import layout
from delta_savers.codec.layout import Record
from delta_savers.engine import hidden, history, rewrite, transcripts
from delta_savers.engine.reader import Reader
from delta_savers.engine.rewrite import ROWS_AT_ONCE, Rewriter
from delta_savers.model.errors import ThreadConflictError
from delta_savers.model.keys import Key
from delta_savers.model.marker import counted, delta_channels
from delta_savers.model.rows import Write
from delta_savers.model.upstream import DeltaSnapshot, is_exit_task, replay

ReducersOf = Callable[[str], Mapping[str, BaseChannel[Any, Any, Any]]]
"""Gives the reducer channels of the graph that wrote a namespace."""


def replayed_channels(reader: Reader, record: Record) -> list[str]:
    """The channels whose value at this checkpoint comes from its ancestors."""
    # langgraph 1.2's updates do not name their delta channels, but the run before them does.
    naming, seen = record, {record.key.id}
    while not counted(naming.metadata) and naming.metadata.get("source") != "loop":
        if (
            not naming.parent_id
            or naming.parent_id in seen
            or not (row := reader.tx.get(record.key.at(naming.parent_id)))
        ):
            return [ch for ch in record.versions if not (record.holds(ch) or ch.startswith(("__", "branch:", "join:")))]
        seen.add((naming := reader.open(row)).key.id)
    names = [*delta_channels(naming.metadata, naming.inline), *naming.snapshots()]
    return [name for name in names if name in record.versions and not record.holds(name)]


def visible_keys(reader: Reader) -> list[Key]:
    """The thread's checkpoints, oldest first, less hidden parents."""
    keys = rewrite.oldest_first(reader)
    hidden_keys = hidden.among(reader.tx, keys)
    return [key for key in keys if key not in hidden_keys]


def doomed_by_prune(reader: Reader, keep_last: int, in_use: Collection[Key] = ()) -> set[Key]:
    """Those `in_use` are kept too, with the subgraph calls that they made."""
    visible = visible_keys(reader)
    by_ns: dict[str, list[Key]] = defaultdict(list)
    for key in visible:
        by_ns[key.ns].append(key)
    kept = {ns: held[-keep_last:] for ns, held in by_ns.items() if keep_last}
    # A subgraph call goes with the checkpoint that made it. In order of name, callers come first.
    for row in reader.pages([kept[ns][-1] for ns in sorted(kept) if ":" in ns], ROWS_AT_ONCE):
        ns = _calling_namespace(row.key.ns)
        while ns and ns not in by_ns:
            ns = _calling_namespace(ns)
        caller = Key(reader.thread_id, ns, (json.loads(row.metadata).get("parents") or {}).get(ns) or "")
        # A caller that is newer than all that are stored is not saved yet.
        superseded = caller.id and ns in by_ns and caller < by_ns[ns][-1] and caller not in kept.get(ns, ())
        # An exit-durability run makes calls from checkpoints that it never saves.
        unsaved = any(key.ns == ns and key < caller for key in in_use) and caller not in by_ns.get(ns, ())
        is_used = unsaved or caller in in_use or any(key.ns == row.key.ns for key in in_use)
        if not is_used and (superseded or (ns in by_ns and ns not in kept)):
            del kept[row.key.ns]
    return set(visible).difference(in_use, *kept.values())


def _calling_namespace(ns: str) -> str:
    """A call adds `|node:task` to its caller's namespace, and then `|1` if it is that task's second."""
    return ns.rpartition(":")[0].rpartition("|")[0]


def prune(reader: Reader, keep_last: int, dry_run: bool = False, reducers: ReducersOf | None = None) -> int:
    doomed = doomed_by_prune(reader, keep_last)
    if not dry_run and not keep_last:
        reader.tx.delete_thread(reader.thread_id)
    elif not dry_run and (doomed or reducers):
        _remove(reader, doomed, fold=True, reducers=reducers)
        _renew_pieces(reader)
    return len(doomed)


def prune_part(reader: Reader, doomed: Collection[Key], limit: int, renew: bool) -> bool:
    """Delete the newest `limit` of `doomed`, which leaves the older ones readable. Returns whether any are left."""
    if doomed:
        _remove(reader, set(sorted(doomed, key=lambda key: key.id)[-limit:]), fold=True)
    if renew and 0 < len(doomed) <= limit:
        _renew_pieces(reader)
    return len(doomed) > limit


def delete_runs(reader: Reader, keys: Collection[Key]) -> None:
    doomed = set(keys)
    anchors = _remove(reader, doomed, fold=False)
    # An exit-durability run hangs its writes on the checkpoint that it started from.
    for row in reader.pages(anchors, ROWS_AT_ONCE):
        step = json.loads(row.metadata).get("step", -2)
        if tasks := {write.task_id for write in row.writes if is_exit_task(write.task_id, step)}:
            reader.tx.delete_tasks(row.key, tasks)
    _renew_pieces(reader)


def _renew_pieces(reader: Reader) -> None:
    """A list is stored as edits to earlier lists, whose pieces hold the items that have since been removed."""
    if reader.tx.piece_refs(reader.thread_id):
        rewrite.repack(reader, compact=True)


def _remove(reader: Reader, doomed: set[Key], fold: bool, reducers: ReducersOf | None = None) -> list[Key]:
    """Returns the surviving checkpoints that lost their last child. Follow it with `_renew_pieces`."""
    parents = {key: key.at(parent_id or "") for key, parent_id in reader.tx.parents(reader.thread_id).items()}
    originals = hidden.among(reader.tx, parents)
    # With the reducers, the stubs of earlier prunes are made again too.
    stubs = {key for key, original in originals.items() if reducers and not original and not parents[key].id}
    doomed = _with_hidden_parents(doomed.difference(originals) | stubs, parents, originals)
    rewriter = Rewriter(reader, compact=bool(reader.tx.piece_refs(reader.thread_id)))
    cut_off = [key for key, parent in parents.items() if key not in doomed and parent in doomed]
    for record in map(reader.open, reader.pages(cut_off, 1)):
        stub = _stub(reader, record, reducers(record.key.ns) if reducers else {})
        if stub and not fold:
            raise ThreadConflictError(
                reader.thread_id,
                f"checkpoint {record.key.id} is built on a run that would be deleted, so nothing was. "
                "Delete the later runs with it, or use prune.",
            )
        if stub:
            rewriter.store([stub])
        if record.head.get("v", 4) < 4 and TASKS in record.values:
            reader.make_plain([record])
            rewriter.row(record)  # it read its sends from the parent
        reader.tx.set_parent(record.key, stub.key.id if stub else None)
    reader.tx.delete(reader.thread_id, list(doomed))
    rewrite.drop_orphaned_entries(reader)
    # A run whose checkpoint hung on a twin left its writes on the twin's original too.
    left = {parents[key] for key in doomed if key in parents}
    left |= {key.at(original) for key, original in originals.items() if original and key in doomed}
    with_children = {parent for key, parent in parents.items() if key not in doomed}
    return [key for key in left - with_children - doomed if key in parents]


def _with_hidden_parents(doomed: set[Key], parents: dict[Key, Key], originals: dict[Key, str | None]) -> set[Key]:
    """A twin goes with its original, and any hidden parent with its last child."""
    doomed = doomed | {key for key, original in originals.items() if original and key.at(original) in doomed}
    while spent := originals.keys() - doomed - {parent for key, parent in parents.items() if key not in doomed}:
        doomed |= spent
    return doomed


def _stub(reader: Reader, record: Record, specs: Mapping[str, BaseChannel[Any, Any, Any]]) -> Record | None:
    """One hidden parent that holds all that `record` needs of its ancestors: each channel's seed and writes.

    Keeping the ancestors themselves would keep checkpoints that cannot be read, for lack of their own.
    A channel whose reducer is in `specs` keeps only its value, and so nothing that a later write removed.
    """
    traces = reader.traces(record.key, channels) if (channels := replayed_channels(reader, record)) else {}
    needed = {channel: history.fold(trace.steps) for channel, trace in traces.items()}
    needed = {ch: s for ch, s in needed.items() if s.seed or s.writes or ch in counted(record.metadata)}
    if not needed:
        return None
    for channel in [ch for ch, step in needed.items() if ch in specs and step.writes]:
        found = transcripts.load_history(reader, record.key, channel, [needed[channel]])
        value = replay(specs[channel], found).get()
        seed = reader.codec.dump(DeltaSnapshot(value), f"channel {channel!r}")
        needed[channel] = needed[channel]._replace(seed=seed, writes=())
    versions = {
        ch: layout.new_version(0) if step.writes else record.versions[ch]
        for ch, step in needed.items()
        if step.seed or not step.writes
    }
    writes = [(channel, blob) for channel, step in needed.items() for _, blob in step.writes]
    stub, task_id = hidden.new_stub(record, versions), str(uuid.uuid4())
    stub.values = {channel: step.seed for channel, step in needed.items() if step.seed}
    stub.writes = [Write("", task_id, idx, channel, blob) for idx, (channel, blob) in enumerate(writes)]
    return stub
