"""Choosing a saver by URL."""

from typing import Unpack

from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_savers.model.errors import SettingError
from delta_savers.model.options import DEFAULT_POOL_SIZE, Options, scheme_of
from delta_savers.savers.base import DeltaSaver
from delta_savers.savers.memory import InMemorySaver
from delta_savers.savers.postgres import PostgresSaver
from delta_savers.savers.sqlite import SqliteSaver


def open_saver(
    url: str,
    *,
    serde: SerializerProtocol | None = None,
    schema: str | None = None,
    pool_size: int = DEFAULT_POOL_SIZE,
    **options: Unpack[Options],
) -> DeltaSaver:
    """The saver for `sqlite:///relative.db`, `sqlite:////absolute.db`, `postgresql://...` or `memory://`.

    `DeltaSaver` lists the options. `schema` and `pool_size` are for Postgres.
    """
    scheme = scheme_of(url) if isinstance(url, str) else ""
    backend = scheme.partition("+")[0]
    if backend in ("postgres", "postgresql"):
        return PostgresSaver(url, serde=serde, schema=schema, pool_size=pool_size, **options)
    if backend not in ("memory", "sqlite"):
        found = f"Unknown URL scheme {scheme!r}" if scheme else "The URL has no scheme"
        raise SettingError(f"{found}: expected sqlite:///agent.db, postgresql://... or memory://")
    if schema:
        raise SettingError("schema is for Postgres only")
    if backend == "memory":
        return InMemorySaver(serde=serde, **options)
    path = url.strip().partition("://")[2]
    if not path.startswith("/") or path == "/":
        raise SettingError("A SQLite URL is sqlite:///relative.db or sqlite:////absolute.db")
    if "?" in path:
        raise SettingError(
            "A SQLite URL takes no query. For options, pass SqliteSaver a sqlite3 connection; "
            "for a file with ? in its name, pass it the path."
        )
    return SqliteSaver(path[1:], serde=serde, **options)
