"""The commands that survey a database."""

from collections import Counter
from typing import Annotated, Any, cast

import typer
from typer import Option

from delta_savers import config as config_file
from delta_savers.cli import output
from delta_savers.cli.commands import command
from delta_savers.cli.output import counted
from delta_savers.cli.session import Exit, Session, Where, parse_where
from delta_savers.lifecycle.threads import Order, ThreadInfo
from delta_savers.model.options import Retention, describe_retention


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
        facts["cache"] = None if settings.checkpoint_cache.max_entries == 0 else settings.checkpoint_cache.type
        policy = describe_retention(Retention(**dict(settings.checkpoint_retention)))
        facts |= {f"retention_{name}": value for name, value in policy.items()} if policy else {"retention": None}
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
    where: Where = None,
    interrupted: Annotated[bool, Option("--interrupted", help="Only threads that wait at an interrupt.")] = False,
    column: Annotated[list[str] | None, Option(metavar="KEY", help="Show this metadata. Repeat it for more.")] = None,
    sizes: Annotated[bool, Option("--sizes", help="Show bytes, which reads every row.")] = False,
    sort: Annotated[str, Option(metavar="id|size|activity", help="The largest or the latest come first.")] = "id",
    limit: Annotated[int | None, Option(min=1, help="At most this many.")] = None,
    after: Annotated[str | None, Option(help="Start after this thread id.")] = None,
) -> None:
    """List threads. A * marks one that waits at an interrupt."""

    def row(info: ThreadInfo) -> dict[str, Any]:
        return {
            "thread_id": info.thread_id,
            # What is asked for takes the place of these, so that a line with a UUID fits in 80 columns.
            **({} if column else {"mode": info.mode}),
            **({} if column or info.bytes is not None else {"checkpoints": info.checkpoints}),
            **({} if info.bytes is None else {"bytes": info.bytes}),
            "last_activity": output.cell(info.last_activity) + (" *" if info.interrupted else ""),
            # The space keeps a key apart from a column of the same name.
            **{f"{key} ": None if key not in info.metadata else str(info.metadata[key]) for key in column or ()},
        }

    session.no_threads()
    found = session.open().threads(
        where=parse_where(where),
        interrupted=interrupted or None,
        sizes=sizes,
        sort=cast(Order, sort),
        after=after,
        limit=limit,
    )
    infos = list(found)
    waiting = sum(info.interrupted for info in infos)
    summary = counted(len(infos), "thread") + (f", {waiting:,} waiting at an interrupt (*)." if waiting else ".")
    session.report([info._asdict() if session.json else row(info) for info in infos], summary)


@command
def size(
    session: Session,
    where: Where = None,
    limit: Annotated[int, Option(min=1, help="How many threads and channels the tables show.")] = 20,
) -> None:
    """Show where the bytes are, and what repack would save."""
    saver = session.open()
    ids = session.named(saver, every=not session.threads, where=where)
    sizes = sorted(saver.thread_sizes(ids, track=output.track), key=lambda found: -found.bytes)
    if session.json:
        return output.as_json([found._asdict() for found in sizes])
    channels: Counter[str] = Counter()
    for found in sizes:
        channels.update(found.channels)
    total, repacked = sum(found.bytes for found in sizes), sum(found.repacked for found in sizes)
    output.table([{"thread_id": s.thread_id, "bytes": s.bytes, "repacked": s.repacked} for s in sizes[:limit]])
    print()
    output.table([{"channel": ch, "bytes": n, "share": f"{n / total:5.0%}"} for ch, n in channels.most_common(limit)])
    for noun, count in (("thread", len(sizes)), ("channel", len(channels))):
        if count > limit:
            output.note(f"Showing the largest {limit:,} of {counted(count, noun)}; --limit shows more.")
    saved = f"about {total - repacked:,} ({1 - repacked / total:.0%})" if repacked < total else "nothing"
    output.note(f"{total:,} bytes in {counted(len(sizes), 'thread')}. repack would save {saved}.")


@command
def verify(session: Session) -> None:
    """Find broken chains, damaged rows and orphans. Changes nothing."""
    saver = session.open()
    problems = saver.verify(session.named(saver) if session.threads else None, track=output.track)
    session.report([problem._asdict() for problem in problems], f"{counted(len(problems), 'problem')}.")
    if problems:
        raise typer.Exit(Exit.FAILED)
