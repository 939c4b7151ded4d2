"""Drop-in LangGraph checkpoint savers that make delta mode safe, fast and small."""

from delta_cache import MemoryCache, RedisCache
from delta_savers.config import DatabaseConfig, from_config
from delta_savers.errors import (
    BrokenHistoryError,
    CheckpointModeMismatchError,
    CheckpointModeReconfigurationError,
    DeltaSaverError,
    InputError,
    SettingError,
    StorageError,
    ThreadConflictError,
    UnsupportedError,
)
from delta_savers.history.cached import CachedHistorySaver
from delta_savers.mode.attach import with_delta
from delta_savers.mode.freeze import frozen_checkpoint_channel_mode, frozen_checkpoint_snapshot_frequency
from delta_savers.mode.gate import GatedSaver
from delta_savers.mode.messages import delta_messages
from delta_savers.savers import (
    AsyncPostgresSaver,
    AsyncSqliteSaver,
    InMemorySaver,
    PostgresSaver,
    SqliteSaver,
    open_saver,
)

__all__ = [
    "AsyncPostgresSaver",
    "AsyncSqliteSaver",
    "BrokenHistoryError",
    "CachedHistorySaver",
    "CheckpointModeMismatchError",
    "CheckpointModeReconfigurationError",
    "DatabaseConfig",
    "DeltaSaverError",
    "GatedSaver",
    "InMemorySaver",
    "InputError",
    "MemoryCache",
    "PostgresSaver",
    "RedisCache",
    "SettingError",
    "SqliteSaver",
    "StorageError",
    "ThreadConflictError",
    "UnsupportedError",
    "delta_messages",
    "from_config",
    "frozen_checkpoint_channel_mode",
    "frozen_checkpoint_snapshot_frequency",
    "open_saver",
    "with_delta",
]
