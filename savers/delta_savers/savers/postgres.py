"""The savers for Postgres."""

from typing import Any, Self, Unpack

from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_savers.model.errors import SettingError
from delta_savers.model.limits import checked_text
from delta_savers.model.options import DEFAULT_POOL_SIZE, Options, check_number
from delta_savers.savers.base import AwaitableSetup, DeltaSaver
from delta_savers.savers.settings import checked


class PostgresSaver(DeltaSaver):
    """Keeps checkpoints in Postgres. `DeltaSaver` lists the options.

    `conn` is a URL, or a psycopg pool or connection, sync or async. `schema` holds the tables, and is created if it is
    missing. `pool_size` bounds the pool that the saver opens for a URL. `pipe` is the official saver's, and is unused.
    """

    def __init__(
        self,
        conn: Any,
        pipe: object = None,
        serde: SerializerProtocol | None = None,
        *,
        schema: str | None = None,
        pool_size: int = DEFAULT_POOL_SIZE,
        **options: Unpack[Options],
    ) -> None:
        settings = checked(options)
        if schema and len(checked_text("schema", schema).encode()) > 63:
            raise SettingError("schema is longer than the 63 bytes that Postgres keeps of a name")
        check_number("pool_size", pool_size)
        try:
            from delta_savers.backends.postgres.store import PostgresStore
        except ImportError as error:
            raise ImportError('PostgresSaver needs: pip install "langgraph-checkpoint-delta[postgres]"') from error
        store = PostgresStore(conn, schema, pool_size, settings.read_only, settings.compact, settings.timeout)
        super().__init__(settings.engine(store, serde), settings)
        if not isinstance(conn, str):
            self.conn = conn

    @classmethod
    def from_conn_string(
        cls,
        conn_string: str,
        *,
        pipeline: bool = False,
        serde: SerializerProtocol | None = None,
        schema: str | None = None,
        pool_size: int = DEFAULT_POOL_SIZE,
        **options: Unpack[Options],
    ) -> Self:
        """The saver for a URL, to use with or without `with`. `pipeline` is the official saver's, and unused."""
        return cls(conn_string, serde=serde, schema=schema, pool_size=pool_size, **options)


class AsyncPostgresSaver(AwaitableSetup, PostgresSaver):
    """`PostgresSaver` with an awaitable `setup()`."""
