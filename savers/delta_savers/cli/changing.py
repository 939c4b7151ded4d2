"""The commands that change or delete threads."""

from collections.abc import Sequence
from typing import Annotated

from typer import Option

from delta_savers.cli import output
from delta_savers.cli.commands import Every, command, load_graph
from delta_savers.cli.output import counted
from delta_savers.cli.session import Change, Exit, Where, fail, is_address, parse_where
from delta_savers.lifecycle.bulk import ThreadResult
from delta_savers.model.errors import SettingError
from delta_savers.model.options import parse_duration
from delta_savers.savers.base import DeltaSaver


def _finish(session: Change, saver: DeltaSaver, results: Sequence[ThreadResult], verb: str) -> None:
    rows = [{verb if name == "checkpoints" else name: value for name, value in r._asdict().items()} for r in results]
    done = [result for result in results if result.bytes_before and not result.error]
    summary = f"{counted(sum(r.checkpoints for r in done), 'checkpoint')} {verb} in {counted(len(done), 'thread')}."
    if not session.dry_run:
        summary += _bytes(sum(r.bytes_before for r in done), sum(r.bytes_after or 0 for r in done))
    if gone := sum(not result.bytes_before for result in results):
        summary += f" {gone:,} already gone."
    session.finish(saver, rows, summary)


def _bytes(before: int, after: int) -> str:
    return f" Bytes: {before:,} to {after:,}."


@command
def convert(
    session: Change,
    graph: Annotated[str, Option(help="module:attr of the graph that wrote the threads.")],
    subgraph: Annotated[list[str] | None, Option(help="NAME=module:attr of a graph that a tool calls.")] = None,
    head_only: Annotated[bool, Option("--head-only", help="Keep only the latest checkpoint.")] = False,
    every: Every = False,
    where: Where = None,
) -> None:
    """Rewrite delta threads in full mode."""
    saver, compiled = session.open(trusted=True), load_graph(graph)
    subgraphs = {name: load_graph(target) for name, _, target in (given.rpartition("=") for given in subgraph or ())}
    ids = session.named(saver, every=every, where=where)
    saver = session.confirmed(saver, f"Convert {counted(len(ids), 'thread')}", trusted=True)
    results = saver.convert_threads(
        ids, compiled, subgraphs=subgraphs, head_only=head_only, dry_run=session.dry_run, track=output.track
    )
    _finish(session, saver, results, "converted")


@command
def prune(
    session: Change,
    keep_last: Annotated[int, Option(min=1, help="How many checkpoints each namespace keeps.")] = 1,
    graph: Annotated[str | None, Option(help="module:attr of the graph, to erase removed messages too.")] = None,
    every: Every = False,
    where: Where = None,
) -> None:
    """Delete threads' older checkpoints."""
    saver, compiled = session.open(trusted=bool(graph)), load_graph(graph) if graph else None
    ids = session.named(saver, every=every, where=where)
    question = f"Delete all but the last {counted(keep_last, 'checkpoint')} of {counted(len(ids), 'thread')}"
    saver = session.confirmed(saver, question, trusted=bool(graph))
    results = saver.prune_threads(ids, keep_last, graph=compiled, dry_run=session.dry_run, track=output.track)
    _finish(session, saver, results, "deleted")


@command
def expire(
    session: Change,
    older_than: Annotated[str, Option(help="Such as 90m, 12h, 30d or 8w.")],
    where: Where = None,
    keep_interrupted: Annotated[
        bool, Option("--keep-interrupted", help="Spare threads that wait at an interrupt.")
    ] = False,
) -> None:
    """Delete the threads that have been idle for longer than --older-than."""
    session.no_threads()
    idle, wanted = parse_duration("--older-than", older_than), parse_where(where)

    def expired(saver: DeltaSaver, dry_run: bool) -> list[str]:
        return saver.expire(idle, where=wanted, keep_interrupted=keep_interrupted, dry_run=dry_run, track=output.track)

    saver = session.open()
    which = "idle threads" if session.yes or session.dry_run else counted(len(expired(saver, True)), "idle thread")
    ids = expired(saver := session.confirmed(saver, f"Delete {which}"), session.dry_run)
    session.finish(saver, [{"thread_id": thread_id} for thread_id in ids], f"{counted(len(ids), 'thread')} deleted.")


@command
def copy(session: Change) -> None:
    """Copy a thread to an unused id. It loses nothing, so it does not ask."""
    saver = session.open()
    source, target = session.named(saver, 2)
    if is_address(target) or target.endswith((".db", ".sqlite", ".sqlite3")):
        raise SettingError("The target is a database, but copy takes a new thread id in the same database")
    if saver.thread_mode(target):
        raise fail(Exit.FAILED, f"Thread {target} already exists")
    if not session.dry_run:
        (saver := session.open(writing=True)).copy_thread(source, target)
    session.finish(saver, [{"source": source, "target": target}], "1 thread copied.")


@command
def delete(session: Change, where: Where = None) -> None:
    """Delete threads. One that is already gone is no error."""
    saver = session.open()
    ids = session.chosen(saver, where=where)
    if not ids:
        return session.report([], "Nothing was deleted.")
    saver = session.confirmed(saver, f"Delete {counted(len(ids), 'thread')}")
    _finish(session, saver, saver.prune_threads(ids, 0, dry_run=session.dry_run, track=output.track), "deleted")


@command
def repack(
    session: Change,
    compact: Annotated[bool, Option(help="The compact format, or the official one.")] = True,
    every: Every = False,
    where: Where = None,
) -> None:
    """Rewrite threads in the compact or the official format."""
    saver = session.open()
    ids = session.named(saver, every=every, where=where)
    question = f"Rewrite {counted(len(ids), 'thread')} in the {'compact' if compact else 'official'} format"
    saver = session.confirmed(saver, question)
    results = saver.repack_threads(ids, compact, dry_run=session.dry_run, track=output.track)
    _finish(session, saver, results, "rewritten")


@command
def vacuum(session: Change) -> None:
    """Drop orphaned pieces and writes, and shrink a SQLite file."""
    session.no_threads()
    saver = session.confirmed(session.open(), "Drop orphans and shrink the data")
    before = saver.disk_bytes()
    dropped = saver.vacuum(dry_run=session.dry_run, track=output.track)
    sizes = _bytes(before, saver.disk_bytes())
    session.finish(
        saver, [problem._asdict() for problem in dropped], f"{counted(len(dropped), 'orphan')} dropped.{sizes}"
    )
    if session.json:
        output.note(sizes.strip())
