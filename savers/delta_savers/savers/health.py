"""Asking the database and the cache whether they answer."""

import time
from typing import Any

from delta_cache import Cache
from delta_savers.engine.engine import Engine, Keeper
from delta_savers.model.errors import StorageError
from delta_savers.model.keys import Key
from delta_savers.model.plans import Plan

# A probe is wanted back long before a run would give up.
_SECONDS = 3.0
_ABSENT = Key("delta-savers-health", "", "00000000-0000-6000-8000-000000000000")


def check(keeper: Keeper, cache: Cache | None) -> Plan[dict[str, Any]]:
    start = time.perf_counter()
    yield from _ask_database(keeper)
    report: dict[str, Any] = {"database": {"ok": True, "seconds": time.perf_counter() - start}, "cache": None}
    if cache is not None:
        start = time.perf_counter()
        answered = yield from keeper.workers.call_if(cache.blocking, cache.ping)
        report["cache"] = {"ok": answered, "seconds": time.perf_counter() - start}
    return report


def _ask_database(keeper: Keeper) -> Plan[None]:
    if not isinstance(keeper, Engine):
        try:
            yield from keeper.get_tuple(_ABSENT.config())
        except Exception as error:
            raise StorageError(f"The wrapped saver failed a read with {type(error).__name__}") from error
        return
    store = keeper.database.store
    deadline = time.monotonic() + (seconds := min(store.timeout, _SECONDS))
    try:
        yield from store.call(store.read, lambda tx: tx.metadata(_ABSENT), deadline)
    except StorageError as error:
        if time.monotonic() < deadline:
            raise
        raise StorageError(f"{store.backend} database {store.location} gave no answer in {seconds:g} s") from error
