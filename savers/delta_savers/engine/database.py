"""A store with its codec and its caches, and the kinds of transaction that run on it."""

import copy
from collections.abc import Callable
from typing import Self, TypeVar

from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_cache import Cache
from delta_savers.backends.store import Store, ThreadLocked, Tx
from delta_savers.codec.memo import Memos
from delta_savers.codec.values import Codec
from delta_savers.engine.cache import history_cache
from delta_savers.engine.reader import Reader
from delta_savers.engine.runs import Runs
from delta_savers.model.errors import BrokenHistoryError, storage_error
from delta_savers.model.plans import Plan, pauses, raise_if_abandoned, run, sleep

T = TypeVar("T")


class Database:
    def __init__(self, store: Store, serde: SerializerProtocol, cache: Cache | None, memos: Memos) -> None:
        self.store = store
        self.codec = Codec(serde, memos)
        self.runs = Runs()
        self.cache = history_cache(cache, store, memos) if cache is not None else None

    def with_serde(self, serde: SerializerProtocol) -> Self:
        clone = copy.copy(self)
        clone.codec = Codec(serde, self.codec.memos)
        return clone

    def require_writable(self) -> None:
        if self.store.read_only:
            message = "This saver was opened with read_only=True, so it cannot write"
            raise storage_error(message, self.store.driver_error)

    def query(self, work: Callable[[Tx], T]) -> T:
        """Read across threads."""
        return self.store.read(work, self.store.deadline())

    def read(self, thread_id: str, work: Callable[[Reader], T]) -> Plan[T]:
        """Read one thread, with the help of what this worker remembers of it."""
        return self.store.call(self._read, thread_id, work, self.store.deadline())

    def _read(self, thread_id: str, work: Callable[[Reader], T], deadline: float) -> T:
        try:
            return self.store.read(lambda tx: work(self._reader(tx, thread_id, remembers=True)), deadline)
        except BrokenHistoryError:
            # A prune or repack between two statements of a read looks like damage. In a snapshot it cannot.
            return self.inspect(thread_id, work)

    def inspect(self, thread_id: str, work: Callable[[Reader], T]) -> T:
        """Run `work` on one state of the thread, trusting nothing that this worker remembers of it."""
        raise_if_abandoned()
        return self.store.snapshot(lambda tx: work(self._reader(tx, thread_id)), self.store.deadline())

    def locked(self, thread_id: str, work: Callable[[Reader], T], deadline: float, *also: str) -> Plan[T]:
        """As `inspect`, but in a transaction that no other writer to the thread, or to those `also`, overlaps."""

        def on_tx(tx: Tx) -> T:
            return work(self._reader(tx, thread_id))

        self.require_writable()
        waiting_for = "the database"
        for pause in pauses(deadline):
            raise_if_abandoned()
            try:
                result: T = yield from self.store.call(self.store.write, [thread_id, *also], on_tx, deadline)
                self.store.commits += 1
                return result
            except ThreadLocked:
                waiting_for = f"another operation on thread {thread_id}"
                self.store.retries += 1
                yield from sleep(pause)
        raise self.store.timed_out(waiting_for)

    def change(self, thread_id: str, work: Callable[[Reader], T], *also: str) -> T:
        """Delete or rewrite some of a thread's rows, and then drop all that is remembered of it."""

        def checked(reader: Reader) -> T:
            reader.require_current()
            return work(reader)

        try:
            return run(self.locked(thread_id, checked, self.store.deadline(), *also))
        finally:
            # A change that fails may have been made, and its reply lost.
            self.forget(thread_id)

    def forget(self, thread_id: str) -> None:
        # The shared cache goes first, or a read could copy the thread from there back into memory.
        if self.cache and self.store.ready:
            run(self.cache.invalidate(thread_id))
        self.codec.memos.forget(thread_id)
        self.runs.forget(thread_id)

    def _reader(self, tx: Tx, thread_id: str, remembers: bool = False) -> Reader:
        return Reader(tx, self.codec, thread_id, self.store, remembers)
