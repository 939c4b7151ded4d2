"""The marker, the gate and the cache around a saver that the caller has built."""

import builtins
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_cache import Cache
from delta_savers.backends.sqlite.store import SqliteStore
from delta_savers.backends.store import Store
from delta_savers.codec.memo import Memos
from delta_savers.engine.database import Database
from delta_savers.engine.engine import Keeper
from delta_savers.model import freeze
from delta_savers.model.errors import SettingError
from delta_savers.model.marker import Mode
from delta_savers.model.options import (
    DEFAULT_MEMORY_LIMIT,
    DEFAULT_POOL_SIZE,
    DEFAULT_TIMEOUT,
    Retention,
    check_size,
    resolve_cache,
)
from delta_savers.model.plans import Plan, call_method
from delta_savers.savers import foreign_operations
from delta_savers.savers.base import DeltaSaver
from delta_savers.savers.foreign import Foreign
from delta_savers.savers.settings import Settings, checked

T = TypeVar("T")

# By name, so that wrapping a saver imports no driver that it does not use.
_OFFICIAL_SQLITE = ("langgraph.checkpoint.sqlite.SqliteSaver", "langgraph.checkpoint.sqlite.aio.AsyncSqliteSaver")
_OFFICIAL_POSTGRES = (
    "langgraph.checkpoint.postgres.PostgresSaver",
    "langgraph.checkpoint.postgres.aio.AsyncPostgresSaver",
)


class _Wrapper(DeltaSaver):
    inner: BaseCheckpointSaver[Any]

    def __init__(self, inner: BaseCheckpointSaver[Any], settings: Settings, gated: bool) -> None:
        if not isinstance(inner, BaseCheckpointSaver):
            raise SettingError(f"{type(self).__name__} wraps a BaseCheckpointSaver, not {type(inner).__name__}")
        self.inner = inner
        keeper: Keeper
        if store := _store_of_official(inner, settings):
            keeper = settings.engine(store, inner.serde)
        else:
            walks = not isinstance(inner, DeltaSaver)
            keeper = Foreign(inner, settings.cache, settings.memos, settings.mode == "delta", walks)
            self.__class__ = foreign_operations.with_capabilities_of(inner.__class__, self.__class__)  # type: ignore[arg-type]
        super().__init__(keeper, settings, gated)

    @property
    def config_specs(self) -> builtins.list[Any]:
        """The wrapped saver's."""
        return self.inner.config_specs

    def setup(self) -> Any:
        """Call the wrapped saver's own `setup`, if it has one. Await the result if that is async."""
        return setup() if (setup := getattr(self.inner, "setup", None)) else None

    def stats(self) -> dict[str, int]:
        """The cache's counters. Around one of our savers, its own cache serves."""
        return self.inner.stats() if isinstance(self.inner, DeltaSaver) else super().stats()

    def _find_database(self) -> Database | None:
        return self.inner._find_database() if isinstance(self.inner, DeltaSaver) else super()._find_database()

    def _operate(self, operation: Callable[..., T], /, *args: Any, **options: Any) -> Plan[T]:
        keeper, name = self._keeper, operation.__name__
        if isinstance(keeper, Foreign) and isinstance(keeper.inner, DeltaSaver):
            # Its method may be overridden, perhaps by one that takes only the official arguments.
            defaults = inspect.signature(operation).parameters
            given = {option: value for option, value in options.items() if value != defaults[option].default}
            return self._monitor.call(name, call_method(keeper.inner, name, *args, **given))
        if isinstance(keeper, Foreign) and name in foreign_operations.BY_NAME:
            return self._monitor.call(name, foreign_operations.BY_NAME[name](keeper, *args, **options))
        return super()._operate(operation, *args, **options)


class GatedSaver(_Wrapper):
    """Marks delta checkpoints, refuses them in full mode, and caches history, around any saver.

    An official SQLite or Postgres saver that has not been subclassed or patched only lends its connection and its
    serializer, so the result has every guarantee and method of our own savers. `DeltaSaver` explains the options.
    For `compact` or `read_only`, give the connection to `SqliteSaver` or `PostgresSaver` instead.

    Attributes:
        inner: The saver that was wrapped.
    """

    def __init__(
        self,
        inner: BaseCheckpointSaver[Any],
        *,
        mode: Mode = "full",
        snapshot_frequency: int | None = None,
        cache: Cache | str | None = "memory",
        serde: SerializerProtocol | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
        retention: Retention | None = None,
    ) -> None:
        settings = checked(
            {
                "mode": mode,
                "snapshot_frequency": snapshot_frequency,
                "cache": cache,
                "timeout": timeout,
                "memory_limit": memory_limit,
                "retention": retention,
            }
        )
        super().__init__(inner, settings, gated=True)
        if serde is not None:
            self.serde = serde


class CachedHistorySaver(_Wrapper):
    """Serves `get_delta_channel_history` from a cache, around any saver. It marks and refuses nothing.

    Attributes:
        inner: The saver that was wrapped.
    """

    def __init__(
        self,
        inner: BaseCheckpointSaver[Any],
        cache: Cache | str = "memory",
        *,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    ) -> None:
        memos = Memos(check_size("memory_limit", memory_limit))
        resolved = resolve_cache(cache, memos, required=True)
        settings = Settings("delta", freeze.frequency_or_default(None), resolved, resolved is not cache, memos)
        super().__init__(inner, settings, gated=False)


def _store_of_official(saver: Any, settings: Settings) -> Store | None:
    """Our store on the connection of an official saver, unless anything about that saver has been changed."""
    name = f"{type(saver).__module__}.{type(saver).__name__}"
    if name not in _OFFICIAL_SQLITE + _OFFICIAL_POSTGRES:
        return None
    if any(callable(getattr(type(saver), attribute, None)) for attribute in vars(saver)):  # a method was replaced
        return None
    # The official saver may stay in use beside us. It takes its lock around each use of its connection.
    if name in _OFFICIAL_SQLITE:
        # On aiosqlite none of its statements can fall inside our transactions, so we need no lock.
        return SqliteStore(saver.conn, False, False, settings.timeout, None if "Async" in name else saver.lock)
    from delta_savers.backends.postgres.store import PostgresStore

    return PostgresStore(saver.conn, None, DEFAULT_POOL_SIZE, False, False, settings.timeout, saver.lock)
