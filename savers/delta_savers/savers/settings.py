"""A saver's options, checked before anything is opened or created."""

from typing import NamedTuple

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_cache import Cache
from delta_savers.backends.store import Store
from delta_savers.codec.memo import Memos
from delta_savers.engine.database import Database
from delta_savers.engine.engine import Engine
from delta_savers.model import freeze
from delta_savers.model.marker import Mode
from delta_savers.model.options import (
    DEFAULT_MEMORY_LIMIT,
    DEFAULT_TIMEOUT,
    Options,
    Retention,
    check_flag,
    check_mode,
    check_names,
    check_retention,
    check_seconds,
    check_size,
    resolve_cache,
)


class Settings(NamedTuple):
    mode: Mode
    snapshot_frequency: int
    cache: Cache | None
    made_cache: bool
    """Whether the cache was made from a name or URL, and so is the saver's to close."""
    memos: Memos
    compact: bool = False
    read_only: bool = False
    timeout: float = DEFAULT_TIMEOUT
    retention: Retention | None = None

    def engine(self, store: Store, serde: SerializerProtocol | None) -> Engine:
        database = Database(store, BaseCheckpointSaver(serde=serde).serde, self.cache, self.memos)
        return Engine(database, self.mode == "delta")


def checked(options: Options) -> Settings:
    check_names(options)
    mode = check_mode(options.get("mode", "full"))
    frequency = freeze.frequency_or_default(options.get("snapshot_frequency"))
    freeze.check(mode, frequency)
    memos = Memos(check_size("memory_limit", options.get("memory_limit", DEFAULT_MEMORY_LIMIT)))
    cache = resolve_cache(options.get("cache", "memory"), memos)
    return Settings(
        mode,
        frequency,
        cache,
        cache is not options.get("cache"),
        cache if isinstance(cache, Memos) else memos,
        check_flag("compact", options.get("compact", False)),
        check_flag("read_only", options.get("read_only", False)),
        check_seconds("timeout", options.get("timeout", DEFAULT_TIMEOUT)),
        check_retention(options.get("retention")),
    )
