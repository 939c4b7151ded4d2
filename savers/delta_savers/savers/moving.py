"""The saver's methods that move whole threads. docs/moving.md has their rules."""

from collections.abc import Sequence
from functools import wraps
from typing import Any, TypedDict, Unpack

from delta_savers.engine.database import Database
from delta_savers.lifecycle import moving
from delta_savers.lifecycle.export_file import File
from delta_savers.lifecycle.moving import Moved
from delta_savers.lifecycle.operations import Track
from delta_savers.model.errors import SettingError
from delta_savers.model.plans import Plan, arun, run
from delta_savers.savers.operations import Operations


class Sending(TypedDict, total=False):
    keep_going: bool
    track: Track


class Receiving(Sending, total=False):
    overwrite: bool
    compact: bool | None
    dry_run: bool


class Moving(Operations):
    def export_threads(
        self, file: File, thread_ids: Sequence[str] | None = None, **options: Unpack[Sending]
    ) -> list[Moved]:
        """Write these threads, or all, to a path or a binary stream. A path gets the whole file or stays as it was.

        keep_going: Report a thread that cannot be moved in the result, where it would raise a `ThreadError`.
        track: Wraps the thread ids, as `tqdm` does.
        """
        return run(self._operate(moving.export_threads, file, thread_ids, **options))

    async def aexport_threads(
        self, file: File, thread_ids: Sequence[str] | None = None, **options: Unpack[Sending]
    ) -> list[Moved]:
        """The async twin of `export_threads`."""
        return await arun(self._operate(moving.export_threads, file, thread_ids, **options))

    def import_threads(
        self, file: File, thread_ids: Sequence[str] | None = None, **options: Unpack[Receiving]
    ) -> list[Moved]:
        """Store these threads, or all, from an export. Takes the options of `export_threads`, and these:

        overwrite: Replace a thread that exists, where it would be a `ThreadConflictError`.
        compact: The format to write, if not the saver's own.
        dry_run: Say what would happen, and change nothing.
        """
        return run(self._operate(moving.import_threads, file, thread_ids, **options))

    async def aimport_threads(
        self, file: File, thread_ids: Sequence[str] | None = None, **options: Unpack[Receiving]
    ) -> list[Moved]:
        """The async twin of `import_threads`."""
        return await arun(self._operate(moving.import_threads, file, thread_ids, **options))

    def migrate_threads(
        self, target: "Moving", thread_ids: Sequence[str] | None = None, **options: Unpack[Receiving]
    ) -> list[Moved]:
        """Copy these threads, or all, to another saver's database. Takes the options of `import_threads`.

        Called again, it brings over the threads that have changed. One that changed in the target is a conflict.
        """
        return run(self._migrate(target, thread_ids, options))

    async def amigrate_threads(
        self, target: "Moving", thread_ids: Sequence[str] | None = None, **options: Unpack[Receiving]
    ) -> list[Moved]:
        """The async twin of `migrate_threads`."""
        return await arun(self._migrate(target, thread_ids, options))

    def _migrate(self, target: "Moving", thread_ids: Sequence[str] | None, options: Receiving) -> Plan[list[Moved]]:
        if not isinstance(target, Moving):
            raise SettingError(f"The target must be a saver from open_saver, not {type(target).__name__}")
        workers = target._database("migrate_threads").store.workers

        async def meet_loop() -> None:
            """The target's async connection, if it has one, has to know its loop before a worker can use it."""
            workers.running_loop()

        yield lambda: None, meet_loop, ()
        return (yield from self._operate(_to_saver, target, thread_ids, **options))


@wraps(moving.migrate_threads)
def _to_saver(source: Database, target: Moving, *args: Any, **options: Any) -> list[Moved]:
    """A wrapper passes an operation's arguments on to its inner saver's method, so the target stays a saver."""
    return moving.migrate_threads(source, target._database("migrate_threads"), *args, **options)
