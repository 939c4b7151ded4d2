"""Moving whole threads to another database, directly or through a file. Each thread arrives whole or not at all."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal, NamedTuple

from delta_savers.engine.database import Database
from delta_savers.engine.reader import Reader
from delta_savers.engine.rewrite import Rewriter, oldest_first
from delta_savers.lifecycle import export_file
from delta_savers.lifecycle.comparing import Outline, check_arrival
from delta_savers.lifecycle.export_file import File, FileReader, FileWriter
from delta_savers.lifecycle.fitting import fitted
from delta_savers.lifecycle.operations import Track, checked_ids
from delta_savers.lifecycle.parcel import Parcel
from delta_savers.lifecycle.verify import damage
from delta_savers.model.errors import BrokenHistoryError, InputError, SettingError, ThreadConflictError, ThreadError
from delta_savers.model.limits import MAX_ID_BYTES, checked_text
from delta_savers.model.options import check_flag

Outcome = Literal["copied", "replaced", "unchanged", "gone", "only_in_target", "conflict", "failed"]

_EXISTS = "it exists already, with other checkpoints or writes. Overwrite it, or delete it first."
_DIVERGED = "the target has checkpoints or writes that the source lacks. Overwrite it to keep the source's."


class Moved(NamedTuple):
    """What became of one thread. `error` is set for a `conflict`, and where it `failed`."""

    thread_id: str
    outcome: Outcome
    error: str | None = None


def _each(thread_ids: Iterable[str], move: Callable[[str], Outcome], keep_going: bool) -> list[Moved]:
    results = []
    for thread_id in thread_ids:
        try:
            results.append(Moved(thread_id, move(thread_id)))
        except ThreadError as error:
            if not keep_going:
                raise
            results.append(
                Moved(thread_id, "conflict" if type(error) is ThreadConflictError else "failed", error.reason)
            )
    return results


@contextmanager
def _about(thread_id: str) -> Iterator[None]:
    """What the target cannot hold, such as NaN in metadata, is one thread's failure."""
    try:
        yield
    except InputError as error:
        raise ThreadError(thread_id, str(error)) from None


def _all_ids(database: Database) -> list[str]:
    return database.query(lambda tx: tx.thread_ids(None, 2**31 - 1))


def _chosen(database: Database, thread_ids: Sequence[str] | None) -> list[str]:
    return _all_ids(database) if thread_ids is None else list(dict.fromkeys(checked_ids("thread_id", thread_ids)))


def _absent(thread_id: str, named: bool) -> Outcome:
    """A thread that was listed may have been deleted since. One that was named may be a mistake."""
    if named:
        raise ThreadError(thread_id, "there is no such thread.")
    return "gone"


def _whole_parcel(reader: Reader) -> Parcel:
    """A thread with a part missing would move without an error, and could replace a good copy."""
    for problem in damage(reader, oldest_first(reader)):
        if problem.kind != "stray_writes":
            raise BrokenHistoryError(reader.thread_id, problem.detail)
    return Parcel.read(reader)


class _Receiver:
    def __init__(self, database: Database, overwrite: bool, compact: bool | None, dry_run: bool) -> None:
        self._database = database
        self._overwrite = check_flag("overwrite", overwrite)
        self._compact = database.store.compact if compact is None else check_flag("compact", compact)
        self._dry_run = check_flag("dry_run", dry_run)
        self._replaced = False

    def __enter__(self) -> "_Receiver":
        if not self._dry_run:
            self._database.require_writable()
            if self._compact:
                self._database.store.enable_pieces()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._replaced:
            self._database.store.erase_log()

    def receive(self, parcel: Parcel, update: bool) -> Outcome:
        """With `update`, the parcel may replace an earlier state of the same thread unasked."""
        with _about(parcel.thread_id):
            checked_text("its id", parcel.thread_id, MAX_ID_BYTES)
            if self._dry_run:
                return self._database.inspect(parcel.thread_id, partial(self._decide, parcel, update))
            return self._database.change(parcel.thread_id, partial(self._store, parcel, update))

    def _decide(self, parcel: Parcel, update: bool, reader: Reader) -> Outcome:
        if not reader.tx.parents(parcel.thread_id):
            return "copied"
        if self._overwrite:
            return "replaced"
        held, sent = Outline.read(reader), Outline.of(parcel.items(reader.codec))
        if held == sent:
            return "unchanged"
        if update and held.led_to(sent):
            return "replaced"
        raise ThreadConflictError(parcel.thread_id, _DIVERGED if update else _EXISTS)

    def _store(self, parcel: Parcel, update: bool, reader: Reader) -> Outcome:
        if (outcome := self._decide(parcel, update, reader)) != "unchanged":
            tx = reader.tx
            if outcome == "replaced" or tx.written(parcel.thread_id) or tx.transcripts.extents(parcel.thread_id):
                self._replaced = True
                tx.delete_thread(parcel.thread_id)
            Rewriter(reader, self._compact).store(fitted(parcel.items(reader.codec), reader))
            check_arrival(reader, parcel.items(reader.codec), parcel.keys())
        return outcome


def export_threads(
    database: Database,
    file: File,
    thread_ids: Sequence[str] | None = None,
    *,
    keep_going: bool = False,
    track: Track = iter,
) -> list[Moved]:
    def export(thread_id: str) -> Outcome:
        parcel = Parcel(thread_id, [])
        try:
            parcel = database.inspect(thread_id, _whole_parcel)
        finally:
            writer.add(parcel)
        return "copied" if parcel.entries else _absent(thread_id, named=thread_ids is not None)

    chosen = _chosen(database, thread_ids)
    with export_file.writing(file) as stream:
        writer = FileWriter(stream, database.codec, chosen)
        return _each(track(chosen), export, keep_going)


def import_threads(
    database: Database,
    file: File,
    thread_ids: Sequence[str] | None = None,
    *,
    overwrite: bool = False,
    compact: bool | None = None,
    dry_run: bool = False,
    keep_going: bool = False,
    track: Track = iter,
) -> list[Moved]:
    parcel, arrived = Parcel("", []), 0

    def wanted() -> Iterator[str]:
        nonlocal parcel
        for thread_id in track(source.thread_ids):
            try:
                parcel = source.take(thread_id)
            except InputError as error:
                count = f"{arrived:,} of its {len(source.thread_ids):,} threads"
                raise InputError(f"{error} {count} {'would arrive' if dry_run else 'arrived'}.") from None
            if named is None or thread_id in named:
                yield thread_id
        source.require_end()

    def receive(thread_id: str) -> Outcome:
        nonlocal arrived
        if not parcel.entries:
            return _absent(thread_id, named is not None)
        outcome = receiver.receive(parcel, update=False)
        arrived += 1
        return outcome

    named = None if thread_ids is None else set(checked_ids("thread_id", thread_ids))
    with export_file.reading(file) as stream:
        source = FileReader(stream, database.codec)
        lacking = _each(
            sorted((named or set()).difference(source.thread_ids)), partial(_absent, named=True), keep_going
        )
        with _Receiver(database, overwrite, compact, dry_run) as receiver:
            return _each(wanted(), receive, keep_going) + lacking


def migrate_threads(
    source: Database,
    target: Database,
    thread_ids: Sequence[str] | None = None,
    *,
    overwrite: bool = False,
    compact: bool | None = None,
    dry_run: bool = False,
    keep_going: bool = False,
    track: Track = iter,
) -> list[Moved]:
    def migrate(thread_id: str) -> Outcome:
        with suppress(BrokenHistoryError):  # a damaged thread can still be overwritten
            held = target.inspect(thread_id, Outline.read) if thread_id in present else None
            if held and held.parents and held == source.inspect(thread_id, Outline.read):
                return "unchanged"
        parcel = source.inspect(thread_id, _whole_parcel)
        return receiver.receive(parcel, update=True) if parcel.entries else _absent(thread_id, thread_ids is not None)

    _require_same_serializer(source, target)
    chosen, present = _chosen(source, thread_ids), set(_all_ids(target))
    if source.store.identity == target.store.identity:
        raise SettingError("The source and the target are the same database")
    with _Receiver(target, overwrite, compact, dry_run) as receiver:
        results = _each(track(chosen), migrate, keep_going)
    extra = sorted(present.difference(chosen)) if thread_ids is None else []
    return results + [Moved(thread_id, "only_in_target") for thread_id in extra]


def _require_same_serializer(source: Database, target: Database) -> None:
    """Values move as the bytes that the source's serializer wrote. Only the encryption around them is done anew."""
    if source.codec.cipher and not target.codec.cipher:
        raise SettingError("The source is encrypted, so the target needs an EncryptedSerializer too")
    if source.codec.opaque and type(source.codec.plain) is not type(target.codec.plain):
        raise SettingError(f"The target needs the source's serializer, {type(source.codec.plain).__name__}")
