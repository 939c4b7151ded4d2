"""The commands that move threads between databases and files."""

import io
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from typer import Argument, Option

from delta_savers.cli import output
from delta_savers.cli.commands import app, command
from delta_savers.cli.session import Change, Exit, Where, fail, is_address, parse_where, with_session
from delta_savers.lifecycle.export_file import check_first_line
from delta_savers.lifecycle.moving import Moved
from delta_savers.model.errors import SettingError, StorageError
from delta_savers.savers.base import DeltaSaver

Overwrite = Annotated[bool, Option("--overwrite", help="Replace threads that the target has in another state.")]
Compact = Annotated[bool | None, Option(help="The format to write: official unless this or a config says otherwise.")]

_DATABASE = "A database is a URL or a SQLite path. Leave out one that a config names."
_NEEDS_A_LOOK = ("only_in_target", "conflict", "failed")
_NOT_MADE_YET = re.compile(r"SQLite database .* does not exist|.* has no checkpoint tables")


@dataclass
class Migration(Change):
    arguments: Annotated[list[str] | None, Argument(metavar="SOURCE TARGET [THREAD]...", help=_DATABASE)] = None
    schema_hint: ClassVar[str] = " --schema is the source's, and --target-schema the target's."


@dataclass
class WithFile(Change):
    arguments: Annotated[list[str] | None, Argument(metavar="DATABASE FILE [THREAD]...", help=_DATABASE)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.threads or is_address(self.threads[0]):
            raise SettingError("Name a file after the database")
        self.file = self.threads.pop(0)
        if self.file == "-":
            raise SettingError("Name a file: - does not stand for standard input or output here")


def _receiver(session: Change, overwrite: bool) -> DeltaSaver:
    """For a dry run, an empty saver in memory stands in for a target that a real run would create."""
    try:
        saver = session.open(writing=not session.dry_run)
        if saver.status()["backend"] == "memory" or saver.status()["location"] == ":memory:":
            raise SettingError("The target is in memory, and would be gone when the command ends")
        if session.dry_run:
            list(saver.threads(limit=1))
    except StorageError as error:
        if not (session.dry_run and _NOT_MADE_YET.fullmatch(str(error))):
            raise
        output.note(f"{error}. A real run would set it up.")
        empty = replace(session, arguments=["memory://", "unused"], config=None, schema=None)  # import needs a file
        session.stack.enter_context(empty.stack)
        return empty.open()
    return session.confirmed(saver, "Overwrite the threads that exist") if overwrite else saver


def _target(saver: DeltaSaver) -> str:
    status = saver.status()
    return "" if status["backend"] == "memory" else f" Target: {status['backend']} {status['location']}"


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
    _finish(session, target, results, _target(target))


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
    stream = session.stack.enter_context(open(session.file, "rb"))  # noqa: SIM115
    check_first_line(io.BytesIO(stream.peek()))  # before the database is created
    saver = _receiver(session, overwrite)
    results = saver.import_threads(
        stream,
        session.threads or None,
        overwrite=overwrite,
        compact=compact,
        dry_run=session.dry_run,
        keep_going=True,
        track=output.track,
    )
    _finish(session, saver, results, _target(saver))
