"""The commands. Each parses, calls the library and prints."""

import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Annotated, Any

import typer
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.graph import StateGraph
from typer import Option

from delta_savers import config as config_file
from delta_savers.cli import output
from delta_savers.cli.session import Change, Exit, Session, fail, is_address, load, with_session
from delta_savers.graph.messages import delta_messages
from delta_savers.model.errors import SettingError, ThreadError
from delta_savers.model.upstream import channels_from_checkpoint

app = typer.Typer(
    help="See and maintain a database of LangGraph checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Every = Annotated[bool, Option("--all", help="Every thread in the database.")]
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def command(function: Callable[..., None]) -> None:
    app.command()(with_session(function))


def _graph(reference: str) -> Any:
    found = load("--graph", reference)
    return found.compile() if isinstance(found, StateGraph) else found


def _each(thread_ids: Sequence[str], column: str, work: Callable[[str], int]) -> list[dict[str, Any]]:
    """One thread's refusal does not stop the others."""
    rows: list[dict[str, Any]] = []
    for thread_id in output.track(thread_ids):
        try:
            rows.append({"thread_id": thread_id, column: work(thread_id), "error": None})
        except (ThreadError, SettingError) as error:
            if len(thread_ids) == 1:
                raise
            rows.append({"thread_id": thread_id, column: 0, "error": str(error)})
    return rows


def _total(rows: Sequence[dict[str, Any]], column: str) -> str:
    return f"{sum(row[column] for row in rows):,} checkpoints {column} in {len(rows):,} threads."


@command
def status(session: Session) -> None:
    """Show where the database is and what it holds."""
    session.no_threads()
    saver = session.open()
    infos = list(saver.threads(sizes=True))
    facts = {name: saver.status()[name] for name in ("backend", "location")}
    if session.config:
        settings = config_file.load(session.config)
        facts["mode"] = settings.checkpoint_channel_mode
        facts["snapshot_frequency"] = settings.checkpoint_delta.snapshot_frequency
        facts["cache"] = settings.checkpoint_cache.type if settings.checkpoint_cache.max_entries else None
    facts["threads"] = len(infos)
    facts["delta_threads"] = sum(info.mode == "delta" for info in infos)
    facts["checkpoints"] = sum(info.checkpoints for info in infos)
    facts["bytes"] = sum(info.bytes or 0 for info in infos)
    if session.json:
        output.as_json(facts)
    else:
        output.table([{"name": name, "value": value} for name, value in facts.items()])


@command
def threads(
    session: Session,
    limit: Annotated[int | None, Option(min=1, help="At most this many.")] = None,
    after: Annotated[str | None, Option(help="Start after this thread id.")] = None,
) -> None:
    """List threads: id, mode, checkpoints, bytes and last activity."""
    session.no_threads()
    rows = [info._asdict() for info in session.open().threads(after=after, limit=limit)]
    session.report(rows, f"{len(rows):,} threads.")


@command
def show(
    session: Session,
    graph: Annotated[str | None, Option(help="module:attr of the graph, to use its reducer.")] = None,
    checkpoint: Annotated[str | None, Option(help="A checkpoint id; the latest by default.")] = None,
) -> None:
    """Print a thread's messages."""
    saver = session.open(trusted=bool(graph))
    (thread_id,) = session.named(saver, 1)
    config: RunnableConfig = {"configurable": {"thread_id": thread_id, "checkpoint_id": checkpoint}}
    if (found := saver.get_tuple(config)) is None:
        raise fail(Exit.NO_SUCH_THREAD, f"Thread {thread_id} has no checkpoint {checkpoint or 'of its own'}")
    if graph:
        messages = saver.attach(_graph(graph), ()).get_state(found.config).values.get("messages", [])
    else:
        specs = {"messages": delta_messages()}
        messages = channels_from_checkpoint(specs, found.checkpoint, saver=saver, config=found.config)[0][
            "messages"
        ].get()
    rows = [m.model_dump() if isinstance(m, BaseMessage) else {"type": "value", "content": m} for m in messages]
    if session.json:
        return output.as_json(rows)
    for row in rows:
        print(output.literal(f"[{row['type']}] {row.get('id') or ''}"))
        calls = [f"calls {call['name']}({call['args']})" for call in row.get("tool_calls", ())]
        text = output.literal("\n".join(filter(None, [str(row["content"]), *calls])), lines=True)
        print("  " + text.replace("\n", "\n  "))


@command
def verify(session: Session) -> None:
    """Find broken chains, damaged rows and orphans, in the threads named or in all. Changes nothing."""
    saver = session.open()
    problems = saver.verify(session.named(saver) if session.threads else None, track=output.track)
    session.report([problem._asdict() for problem in problems], f"{len(problems):,} problems.")
    if problems:
        raise typer.Exit(Exit.FAILED)


@command
def convert(
    session: Change,
    graph: Annotated[str, Option(help="module:attr of the graph that wrote the threads.")],
    subgraph: Annotated[list[str] | None, Option(help="NAME=module:attr of a graph that a tool calls.")] = None,
    head_only: Annotated[bool, Option("--head-only", help="Keep only the latest checkpoint.")] = False,
    every: Every = False,
) -> None:
    """Rewrite delta threads in full mode."""
    saver, compiled = session.open(trusted=True), _graph(graph)
    subgraphs = {name: _graph(reference) for name, _, reference in (given.rpartition("=") for given in subgraph or ())}
    ids = session.named(saver, every=every)
    saver = session.confirmed(saver, f"Convert {len(ids):,} threads", trusted=True)
    rows = _each(
        ids,
        "converted",
        lambda t: saver.convert(t, compiled, subgraphs=subgraphs, head_only=head_only, dry_run=session.dry_run),
    )
    session.finish(saver, rows, _total(rows, "converted"))


@command
def prune(
    session: Change,
    keep_last: Annotated[int, Option(min=1, help="How many checkpoints each namespace keeps.")] = 1,
    every: Every = False,
) -> None:
    """Delete threads' older checkpoints."""
    saver = session.open()
    ids = session.named(saver, every=every)
    saver = session.confirmed(saver, f"Delete all but the last {keep_last:,} checkpoints of {len(ids):,} threads")
    rows = _each(ids, "deleted", lambda t: saver.prune([t], keep_last=keep_last, dry_run=session.dry_run))
    session.finish(saver, rows, _total(rows, "deleted"))


@command
def expire(session: Change, older_than: Annotated[str, Option(help="Such as 90m, 12h, 30d or 8w.")]) -> None:
    """Delete the threads that have been idle for longer than --older-than."""
    session.no_threads()
    if not (age := re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([smhdw])", older_than.strip())):
        raise SettingError(f"--older-than takes a number and s, m, h, d or w, such as 30d; not {older_than!r}")
    idle, saver = timedelta(**{_UNITS[age[2]]: float(age[1])}), session.open()
    count = "the" if session.yes or session.dry_run else f"{len(saver.expire(idle, dry_run=True)):,}"
    saver = session.confirmed(saver, f"Delete {count} idle threads")
    ids = saver.expire(idle, dry_run=session.dry_run, track=output.track)
    session.finish(saver, [{"thread_id": thread_id} for thread_id in ids], f"{len(ids):,} threads deleted.")


@command
def copy(session: Change) -> None:
    """Copy the first thread to the second id, which must be unused. It loses nothing, so it does not ask."""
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
def delete(session: Change) -> None:
    """Delete threads."""
    saver = session.open()
    if not session.threads:
        raise SettingError("Name one or more threads")
    ids = session.named(saver)
    saver = session.confirmed(saver, f"Delete {len(ids):,} threads")
    rows = _each(ids, "deleted", lambda t: saver.prune([t], strategy="delete", dry_run=session.dry_run))
    session.finish(saver, rows, _total(rows, "deleted"))


@command
def repack(
    session: Change,
    compact: Annotated[bool, Option(help="The compact format, or the official one.")] = True,
    every: Every = False,
) -> None:
    """Rewrite threads in the compact or the official format."""
    saver = session.open()
    ids = session.named(saver, every=every)
    saver = session.confirmed(
        saver, f"Rewrite {len(ids):,} threads in the {'compact' if compact else 'official'} format"
    )
    rows = _each(ids, "rewritten", lambda t: saver.repack(t, compact, dry_run=session.dry_run))
    session.finish(saver, rows, _total(rows, "rewritten"))


@command
def vacuum(session: Change) -> None:
    """Drop orphaned pieces and writes, and shrink a SQLite file."""
    session.no_threads()
    saver = session.confirmed(session.open(), "Drop orphans and shrink the data")
    dropped = saver.vacuum(dry_run=session.dry_run, track=output.track)
    session.finish(saver, [problem._asdict() for problem in dropped], f"{len(dropped):,} orphans dropped.")
