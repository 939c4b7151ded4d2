"""History cache backends. They hold opaque records and know nothing of checkpoints."""

from delta_cache.base import COUNTERS, Cache
from delta_cache.memory import MemoryCache
from delta_cache.redis import RedisCache

__all__ = ["COUNTERS", "Cache", "MemoryCache", "RedisCache"]
