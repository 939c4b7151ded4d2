"""The Redis backend on a cluster that a URL names."""

from functools import partial
from typing import Any

from delta_cache.process import PerProcess
from delta_cache.redis import TIMEOUT_SECONDS, RedisCache, _connect


class _LazyCluster:
    """`RedisCluster` connects as it is built, and a cache that is down must not stop a saver from opening."""

    def __init__(self, url: str) -> None:
        node = _connect(url)  # checks the URL, and opens no connection
        options = node.connection_pool.connection_kwargs
        if "path" in options or options.get("db"):
            raise ValueError("A Redis Cluster needs a redis:// or rediss:// URL, and has only database 0")
        from redis import RedisCluster

        timeouts = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
        self._cluster: PerProcess[Any] = PerProcess(partial(RedisCluster.from_url, url, **timeouts))
        self.get_encoder = node.get_encoder

    def execute_command(self, *command: object) -> Any:
        return self._cluster().execute_command(*command)

    def close(self) -> None:
        if (cluster := self._cluster.take()) is not None:
            cluster.disconnect_connection_pools()  # older redis-py does not close the pools that a URL made
            cluster.close()


class RedisClusterCache(RedisCache):
    """Takes the URL of any one node, and learns the others from it."""

    def __init__(self, url: str, *args: Any, **options: Any) -> None:
        super().__init__(_LazyCluster(url), *args, **options)

    def close(self) -> None:
        super().close()
        self._client.close()
