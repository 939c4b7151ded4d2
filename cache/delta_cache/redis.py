"""The Redis backend. An entry is one hash, so every operation is a script on one key."""

import inspect
import logging
import secrets
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any

from delta_cache.base import Cache, Found, Groups, whole_number
from delta_cache.process import PerProcess, keep_swept
from delta_cache.write_queue import Batch, WriteQueue

logger = logging.getLogger("delta_cache")

TIMEOUT_SECONDS = 0.25
PAUSE_SECONDS = 2.0
_MAX_MISSED_PURGES = 100_000

# Fields: `lease`, `newest` (the greatest record id), and `<group>:<record id>`.
_PRELUDE = """
local key = KEYS[1]
local kind = redis.call('TYPE', key).ok
if kind ~= 'hash' and kind ~= 'none' then redis.call('DEL', key) end
local lease = redis.call('HGET', key, 'lease')
local newest = redis.call('HGET', key, 'newest') or ''
local function in_groups(groups)
  local found = {}
  if groups == '' then return found end
  for _, field in ipairs(redis.call('HKEYS', key)) do
    local group = string.match(field, '^(%x+):')
    if group and string.find(groups, group, 1, true) then found[#found + 1] = field end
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
local held = {{}}
if lease == ARGV[4] then
  for i = 5, #ARGV do held[ARGV[i]] = true end
elseif not lease then
  lease = ARGV[1]
  redis.call('HSET', key, 'lease', lease)
end
if ARGV[2] ~= '0' then redis.call('EXPIRE', key, ARGV[2]) end
local reply = {{lease}}
for _, field in ipairs(in_groups(ARGV[3])) do
  reply[#reply + 1] = field
  reply[#reply + 1] = not held[field] and redis.call('HGET', key, field)
end
return reply
"""
_WRITE = f"""{_PRELUDE}
if lease ~= ARGV[1] then return 0 end
if greater(ARGV[4], newest) then newest = ARGV[4] end
redis.call('HSET', key, 'newest', newest)  -- first, because a full server refuses only a script's first write
local written = {{}}
for i = 5, #ARGV, 2 do
  written[ARGV[i]] = true
  if ARGV[i + 1] ~= '' then redis.call('HSET', key, ARGV[i], ARGV[i + 1]) end
end
for _, field in ipairs(in_groups(ARGV[3])) do
  if not written[field] then redis.call('HDEL', key, field) end
end
if ARGV[2] ~= '0' then redis.call('EXPIRE', key, ARGV[2]) end
return 1
"""
_INVALIDATE_AFTER = f"""{_PRELUDE}
if greater(newest, ARGV[2]) then redis.call('DEL', key)
elseif lease then redis.call('HSET', key, 'lease', ARGV[1]) end
"""

# Not a lease that any entry has, so a write that follows a failed read stores nothing.
NO_ANSWER = Found("none", {})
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


def _fields(groups: Groups) -> dict[str, bytes]:
    return {f"{group}:{name}": record for group, records in groups.items() for name, record in records.items()}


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
        self._queue = PerProcess(partial(WriteQueue, self._send))
        self._paused_until = 0.0
        self._missed_purges: set[str] = set()

    @property
    def paused(self) -> bool:
        """Whether calls skip the server, because one has just failed."""
        return time.monotonic() < self._paused_until

    def read(self, key: str, groups: Collection[str], held: Found = NO_ANSWER) -> Found:
        """The records in `groups`. Those that the caller has `held` under the same lease are not sent again."""
        if key in self._missed_purges and not self._purge(key):
            return NO_ANSWER
        self._queue().flush(key)
        reply = self._run(
            _READ, key, secrets.token_hex(8), self.ttl_seconds, " ".join(groups), held.lease, *_fields(held.groups)
        )
        if reply is _FAILED:
            return NO_ANSWER
        found: dict[str, dict[str, bytes]] = {}
        for field, record in zip(reply[1::2], reply[2::2], strict=True):
            group, _, record_id = field.decode(errors="replace").partition(":")
            found.setdefault(group, {})[record_id] = held.groups[group][record_id] if record is None else record
        lease = reply[0].decode(errors="replace")
        if not (len(lease) == 16 and lease.isascii()):
            self._purge(key)
        return Found(lease, found)

    def write(
        self,
        key: str,
        groups: Groups,
        lease: str,
        replace: Collection[str],
        refused: Callable[[], None] | None = None,
        more_follow: bool = False,
    ) -> None:
        """Returns at once. A background thread sends the records, and calls `refused` if the lease has ended.

        If `more_follow`, they wait for the entry's next write, or for a few seconds.
        """
        if not self.paused:
            self._queue().add(key, lease, groups, replace, refused)
            if not more_follow:
                self._queue().send_soon(key)

    def flush(self) -> None:
        """Wait until this process's writes have been sent."""
        self._queue().flush_all()

    def _send(self, key: str, batch: Batch) -> None:
        newest = max(name for records in batch.groups.values() for name in records)
        fields = chain.from_iterable(_fields(batch.groups).items())
        stored = self._run(_WRITE, key, batch.lease, self.ttl_seconds, " ".join(batch.replace), newest, *fields)
        if stored == 0 and batch.refused:
            batch.refused()

    def invalidate(self, key: str, after: str | None = None) -> None:
        if after is not None:
            self._queue().flush(key)  # its lease is about to end
        if after is None or self._run(_INVALIDATE_AFTER, key, secrets.token_hex(8), after) is _FAILED:
            self._purge(key)

    def ping(self) -> bool:
        self._paused_until = 0.0
        return self._call("PING") is not _FAILED

    def sweep(self) -> None:
        """Make the purges that the server missed."""
        for key in list(self._missed_purges):
            if not self._purge(key):
                break

    def close(self) -> None:
        self.flush()
        self.sweep()
        if self._owns_client:
            self._client.close()

    def _purge(self, key: str) -> bool:
        self._queue().discard(key)
        self._missed_purges.discard(key)
        done = self._call("DEL", self._prefixed(key)) is not _FAILED
        if not done and len(self._missed_purges) < _MAX_MISSED_PURGES:
            self._missed_purges.add(key)
            keep_swept(self)
        return done

    def _prefixed(self, key: str) -> str:
        return f"{self.key_prefix}:{key}"

    def _run(self, script: str, key: str, *args: object) -> Any:
        return self._call("EVAL", script, 1, self._prefixed(key), *args)

    def _call(self, *command: object) -> Any:
        if self.paused:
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
