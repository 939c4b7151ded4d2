"""Drop-in LangGraph checkpoint savers that make delta mode safe, fast and small."""

from delta_cache import Cache, MemoryCache, RedisCache
from delta_savers.config import DatabaseConfig, from_config
from delta_savers.graph.attach import with_delta
from delta_savers.graph.messages import delta_messages
from delta_savers.lifecycle.bulk import ThreadResult
from delta_savers.lifecycle.moving import Moved
from delta_savers.lifecycle.sizes import ThreadSize
from delta_savers.lifecycle.states import Difference, NotFoundError, ThreadState
from delta_savers.lifecycle.threads import ThreadInfo
from delta_savers.lifecycle.timeline import CheckpointInfo
from delta_savers.lifecycle.verify import Problem
from delta_savers.model.errors import (
    BrokenHistoryError,
    CheckpointModeMismatchError,
    CheckpointModeReconfigurationError,
    DeltaSaverError,
    InputError,
    SettingError,
    StorageError,
    ThreadConflictError,
    ThreadError,
    UnsupportedError,
)
from delta_savers.model.freeze import frozen_checkpoint_channel_mode, frozen_checkpoint_snapshot_frequency
from delta_savers.model.options import Retention
from delta_savers.savers.base import DeltaSaver
from delta_savers.savers.memory import InMemorySaver, MemorySaver
from delta_savers.savers.opening import open_saver
from delta_savers.savers.postgres import AsyncPostgresSaver, PostgresSaver
from delta_savers.savers.sqlite import AsyncSqliteSaver, SqliteSaver
from delta_savers.savers.wrappers import CachedHistorySaver, GatedSaver

__all__ = [
    "AsyncPostgresSaver",
    "AsyncSqliteSaver",
    "BrokenHistoryError",
    "Cache",
    "CachedHistorySaver",
    "CheckpointInfo",
    "CheckpointModeMismatchError",
    "CheckpointModeReconfigurationError",
    "DatabaseConfig",
    "DeltaSaver",
    "DeltaSaverError",
    "Difference",
    "GatedSaver",
    "InMemorySaver",
    "InputError",
    "MemoryCache",
    "MemorySaver",
    "Moved",
    "NotFoundError",
    "PostgresSaver",
    "Problem",
    "RedisCache",
    "Retention",
    "SettingError",
    "SqliteSaver",
    "StorageError",
    "ThreadConflictError",
    "ThreadError",
    "ThreadInfo",
    "ThreadResult",
    "ThreadSize",
    "ThreadState",
    "UnsupportedError",
    "delta_messages",
    "from_config",
    "frozen_checkpoint_channel_mode",
    "frozen_checkpoint_snapshot_frequency",
    "open_saver",
    "with_delta",
]
