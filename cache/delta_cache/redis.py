"""The Redis backend. An entry is one hash, so every operation is a script on one key."""

import inspect
import logging
import secrets
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from delta_cache.base import Cache, Found, Lanes, whole_number
from delta_cache.process import PerProcess, keep_swept

logger = logging.getLogger("delta_cache")

TIMEOUT_SECONDS = 0.25
PAUSE_SECONDS = 2.0
_MAX_OWED = 100_000
# Lua hashes every string that passes through it, which for a long record takes longer than asking for it apart.
_MAX_SCRIPT_BYTES = 2**17

# Fields: `lease`, `newest` (the greatest record id), and `<lane>:<record id>`.
_PRELUDE = """
local key = KEYS[1]
local kind = redis.call('TYPE', key).ok
if kind ~= 'hash' and kind ~= 'none' then redis.call('DEL', key) end
local lease = redis.call('HGET', key, 'lease')
local newest = redis.call('HGET', key, 'newest') or ''
local function in_lanes(lanes)
  local found = {}
  if lanes == '' then return found end
  for _, field in ipairs(redis.call('HKEYS', key)) do
    local lane = string.match(field, '^(%x+):')
    if lane and string.find(lanes, lane, 1, true) then found[#found + 1] = field end
  end
  return found
end
local function greater(a, b)  -- by byte: Lua's own order follows the server's locale
  for i = 1, math.min(#a, #b) do
    if a:byte(i) ~= b:byte(i) then return a:byte(i) > b:byte(i) end
  end
  return #a > #b
end
"""
_READ = f"""{_PRELUDE}
if not lease then
  lease = ARGV[1]
  redis.call('HSET', key, 'lease', lease)
end
if ARGV[2] ~= '0' and redis.call('TTL', key) == -1 then redis.call('EXPIRE', key, ARGV[2]) end
local reply = {{lease}}
for _, field in ipairs(in_lanes(ARGV[3])) do
  reply[#reply + 1] = field
  reply[#reply + 1] = redis.call('HSTRLEN', key, field) <= {_MAX_SCRIPT_BYTES} and redis.call('HGET', key, field)
end
return reply
"""
_WRITE = f"""{_PRELUDE}
if not lease or (ARGV[1] ~= '' and ARGV[1] ~= lease) then return end
if greater(ARGV[3], newest) then newest = ARGV[3] end
redis.call('HSET', key, 'newest', newest)  -- first, because a full server refuses only a script's first write
for _, field in ipairs(in_lanes(ARGV[2])) do redis.call('HDEL', key, field) end
for i = 4, #ARGV, 2 do redis.call('HSET', key, ARGV[i], ARGV[i + 1]) end
"""
_INVALIDATE_AFTER = f"""{_PRELUDE}
if greater(newest, ARGV[2]) then redis.call('DEL', key)
elseif lease then redis.call('HSET', key, 'lease', ARGV[1]) end
"""

# Not a lease that any entry has, so a write that follows a failed read stores nothing.
_NOTHING = Found("none", {})
_FAILED: Any = object()


def _connect(url: str) -> Any:
    try:
        from redis import Redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry
    except ImportError:
        raise ImportError('A Redis cache needs: pip install "langgraph-checkpoint-delta[redis]"') from None
    try:
        client = Redis.from_url(
            url,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # an unknown URL option fails here, not on each call
    except (TypeError, ValueError):
        raise ValueError(
            "The cache's Redis URL is not valid: expected redis://, rediss:// or unix:// "
            "with options that redis-py knows, and a percent-encoded password"
        ) from None
    return client


class RedisCache(Cache):
    """Shares history between workers. Takes a URL, or a synchronous `Redis` or `RedisCluster` client.

    No failure of the server reaches the caller. After one, calls skip the server for two seconds.
    """

    name = "redis"
    blocking = True

    def __init__(self, url: Any, ttl_seconds: int = 86400, key_prefix: str = "delta-savers") -> None:
        super().__init__()
        self.ttl_seconds = whole_number("ttl_seconds", ttl_seconds, 0)
        self.key_prefix = key_prefix
        self._owns_client = isinstance(url, str)
        self._client = _connect(url) if self._owns_client else url
        execute = getattr(self._client, "execute_command", None)
        if execute is None or inspect.iscoroutinefunction(execute):
            raise ValueError("RedisCache takes a URL or a synchronous client, which serves async calls too")
        if self._client.get_encoder().decode_responses:
            raise ValueError("RedisCache stores bytes: it needs a client with decode_responses=False")
        self._waiters = PerProcess(partial(ThreadPoolExecutor, 16, "delta-cache-redis"))
        self._paused_until = 0.0
        self._owed: set[str] = set()

    def read(self, key: str, lanes: Collection[str]) -> Found:
        if key in self._owed and not self._purge(key):
            return _NOTHING
        reply = self._run(_READ, key, secrets.token_hex(8), self.ttl_seconds, " ".join(lanes))
        if reply is _FAILED:
            return _NOTHING
        records = dict(zip(reply[1::2], reply[2::2], strict=True))
        if long := [name for name, record in records.items() if record is None]:
            fetched = self._call("HMGET", self._prefixed(key), "lease", *long)
            if fetched is _FAILED or fetched[0] != reply[0]:
                return _NOTHING
            records.update(zip(long, fetched[1:], strict=True))
        found: dict[str, dict[str, bytes]] = {}
        for name, record in records.items():
            lane, _, record_id = name.decode(errors="replace").partition(":")
            if record is not None:
                found.setdefault(lane, {})[record_id] = record
        lease = reply[0].decode(errors="replace")
        if not (len(lease) == 16 and lease.isascii()):
            self._purge(key)
        return Found(lease, found)

    def write(self, key: str, lanes: Lanes, lease: str | None, replace: Collection[str]) -> None:
        fields = [(f"{lane}:{name}", record) for lane in lanes for name, record in lanes[lane].items()]
        newest = max(name for records in lanes.values() for name in records)
        self._run(_WRITE, key, lease or "", " ".join(replace), newest, *(x for pair in fields for x in pair))

    def invalidate(self, key: str, after: str | None = None) -> None:
        if after is None or self._run(_INVALIDATE_AFTER, key, secrets.token_hex(8), after) is _FAILED:
            self._purge(key)

    def ping(self) -> bool:
        self._paused_until = 0.0
        return self._call("PING") is not _FAILED

    def sweep(self) -> None:
        """Make the purges that the server missed."""
        for key in list(self._owed):
            if not self._purge(key):
                break

    def close(self) -> None:
        self.sweep()
        if self._owns_client:
            self._client.close()

    def _purge(self, key: str) -> bool:
        self._owed.discard(key)
        done = self._call("DEL", self._prefixed(key)) is not _FAILED
        if not done and len(self._owed) < _MAX_OWED:
            self._owed.add(key)
            keep_swept(self)
        return done

    def _prefixed(self, key: str) -> str:
        return f"{self.key_prefix}:{key}"

    def _run(self, script: str, key: str, *args: object) -> Any:
        return self._call("EVAL", script, 1, self._prefixed(key), *args)

    def _call(self, *command: object) -> Any:
        if time.monotonic() < self._paused_until:
            return _FAILED
        try:
            if self._owns_client:
                return self._client.execute_command(*command)
            # The caller's client has its own timeouts and retries, which may be endless.
            reply = self._waiters().submit(self._client.execute_command, *command)
            try:
                return reply.result(TIMEOUT_SECONDS)
            finally:
                reply.cancel()
        except Exception as error:
            self._paused_until = time.monotonic() + PAUSE_SECONDS
            self.count("errors")
            logger.warning("Redis cache failed (%s); reading from the database", type(error).__name__)
            return _FAILED

    def __repr__(self) -> str:
        return f"RedisCache(ttl_seconds={self.ttl_seconds}, key_prefix={self.key_prefix!r})"
