"""The commands that move threads between databases and files."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from typer import Argument, Option

from delta_savers.cli import output
from delta_savers.cli.commands import app, command
from delta_savers.cli.session import Change, Exit, Where, fail, is_address, parse_where, with_session
from delta_savers.lifecycle.moving import Moved
from delta_savers.model.errors import SettingError
from delta_savers.savers.base import DeltaSaver

Overwrite = Annotated[bool, Option("--overwrite", help="Replace threads that the target has in another state.")]
Compact = Annotated[bool | None, Option(help="The format to write: official unless this or a config says otherwise.")]

_DATABASE = "A database is a URL or a SQLite path. Leave out one that a config names."
_NEEDS_A_LOOK = ("only_in_target", "conflict", "failed")


@dataclass
class Migration(Change):
    arguments: Annotated[list[str] | None, Argument(metavar="SOURCE TARGET [THREAD]...", help=_DATABASE)] = None


@dataclass
class WithFile(Change):
    arguments: Annotated[list[str] | None, Argument(metavar="DATABASE FILE [THREAD]...", help=_DATABASE)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.threads or is_address(self.threads[0]):
            raise SettingError("Name a file after the database")
        self.file = self.threads.pop(0)


def _receiver(session: Change, overwrite: bool) -> DeltaSaver:
    saver = session.open(writing=not session.dry_run)
    return session.confirmed(saver, "Overwrite the threads that exist") if overwrite else saver


def _finish(session: Change, saver: DeltaSaver, results: Sequence[Moved], more: str = "") -> None:
    """People get the threads that need a look, and each reason once. JSON has every thread."""
    counts = Counter(result.outcome.replace("_", " ") for result in results)
    summary = f"Threads: {', '.join(f'{count:,} {outcome}' for outcome, count in counts.items()) or 'none'}.{more}"
    if session.json:
        return session.finish(saver, [result._asdict() for result in results], summary)
    rows = [{"thread_id": r.thread_id, "outcome": r.outcome} for r in results if r.outcome in _NEEDS_A_LOOK]
    session.finish(saver, rows, summary)
    if reasons := dict.fromkeys(f"{result.outcome}: {result.error}" for result in results if result.error):
        for reason in reasons:
            output.note(reason)
        raise fail(Exit.FAILED, "Some threads were left out")


@command
def migrate(
    session: Migration,
    overwrite: Overwrite = False,
    compact: Compact = None,
    target_config: Annotated[str | None, Option(help="A config.yaml that names the target.")] = None,
    target_schema: Annotated[str | None, Option(help="The target's Postgres schema.")] = None,
    target_serde: Annotated[str | None, Option(help="The target's serializer, if not --serde.")] = None,
) -> None:
    """Copy threads to another database. Run it again to bring over what has changed."""
    if not (target_config or session.threads):
        raise SettingError("Name the target after the source: a URL, a SQLite path, or --target-config config.yaml")
    there = replace(
        session,
        arguments=[] if target_config else [session.threads.pop(0)],
        config=target_config,
        schema=target_schema,
        serde=target_serde or session.serde,
    )
    session.stack.enter_context(there.stack)
    source = session.open()
    ids = session.named(source) if session.threads else None
    target = _receiver(there, overwrite)
    results = source.migrate_threads(
        target, ids, overwrite=overwrite, compact=compact, dry_run=session.dry_run, keep_going=True, track=output.track
    )
    _finish(session, target, results)


@command
def export(session: WithFile, where: Where = None) -> None:
    """Write threads to a file: those named, those that match --where, or all."""
    saver = session.open()
    ids = session.named(saver) if session.threads else None
    if where and ids:
        raise SettingError("Name threads or use --where, not both")
    if where and not (ids := [info.thread_id for info in saver.threads(where=parse_where(where))]):
        raise fail(Exit.NO_SUCH_THREAD, "No thread matches --where, so no file was written")
    if session.dry_run:
        with open(os.devnull, "wb") as nowhere:
            return _finish(session, saver, saver.export_threads(nowhere, ids, keep_going=True, track=output.track))
    if os.path.exists(session.file):
        session.ask(f"Replace {session.file}?")
    results = saver.export_threads(session.file, ids, keep_going=True, track=output.track)
    _finish(session, saver, results, f" The file has {os.path.getsize(session.file):,} bytes.")


@app.command("import")
@with_session
def import_(session: WithFile, overwrite: Overwrite = False, compact: Compact = None) -> None:
    """Store the threads of an export file: those named, or all."""
    if not os.path.exists(session.file):
        raise SettingError(f"There is no file {session.file}")
    saver = _receiver(session, overwrite)
    results = saver.import_threads(
        session.file,
        session.threads or None,
        overwrite=overwrite,
        compact=compact,
        dry_run=session.dry_run,
        keep_going=True,
        track=output.track,
    )
    _finish(session, saver, results)
