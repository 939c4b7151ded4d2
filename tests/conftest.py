import os
import uuid
import zlib
from contextlib import ExitStack, closing
from importlib.metadata import version

import pytest
from hypothesis import HealthCheck, settings
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from packaging.version import Version

from delta_savers import RedisCache
from delta_savers.model import freeze
from tests.support import servers
from tests.support.connections import CONNECTIONS
from tests.support.databases import ON_DISK, STORES, Database
from tests.support.graphs import Awaited

LONG = bool(os.environ.get("LONG_TESTS"))
EFFORT = 10 if LONG else 1
PARTITIONED = bool(os.environ.get("PARTITIONED_TABLES"))

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def needs(package, release):
    """Skips a test of something that older releases of `package` lack."""
    return pytest.mark.skipif(Version(version(package)) < Version(release), reason=f"needs {package} {release}")


@pytest.fixture(scope="session")
def postgres_url():
    with servers.postgres_url() as url:
        yield url


@pytest.fixture(scope="session")
def own_postgres():
    """A server that tests may stop or freeze."""
    with servers.Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis_url():
    with servers.redis_url() as url:
        yield url


@pytest.fixture(autouse=True)
def unfrozen(monkeypatch):
    monkeypatch.setattr(freeze, "_frozen", None)


@pytest.fixture
def new_database(request, tmp_path):
    with ExitStack() as stack:

        def new(kind, compact=False, connection="address"):
            address = str(tmp_path / f"{uuid.uuid4().hex}.db")
            if kind == "postgres":
                address, _ = stack.enter_context(servers.scratch_schema(request.getfixturevalue("postgres_url")))
            database = stack.enter_context(closing(Database(kind, address, compact, connection)))
            if kind == "postgres" and PARTITIONED:
                database.partition()
            return database

        yield new


@pytest.fixture(params=[False, True], ids=["official", "compact"])
def compact(request):
    return request.param


@pytest.fixture(params=STORES)
def db(request, new_database, compact):
    """Each store, in each format. Tests share out the kinds of connection; `SEED` deals them again."""
    kinds = CONNECTIONS[request.param]
    choice = zlib.crc32(f"{request.node.name}{os.environ.get('SEED', '')}".encode())
    return new_database(request.param, compact, kinds[choice % len(kinds)])


@pytest.fixture(params=ON_DISK)
def disk(request, new_database, compact):
    return new_database(request.param, compact)


@pytest.fixture(params=ON_DISK)
def shared(request, new_database):
    """A database that the official savers can open too."""
    return new_database(request.param)


@pytest.fixture
def postgres(new_database, compact):
    return new_database("postgres", compact)


@pytest.fixture
def redis_cache(redis_url):
    with closing(RedisCache(redis_url, key_prefix=uuid.uuid4().hex)) as cache:
        yield cache


@pytest.fixture(params=[None, "memory", "redis"])
def cache(request):
    return request.getfixturevalue("redis_cache") if request.param == "redis" else request.param


@pytest.fixture(params=["sync", "async"])
def via(request):
    """Wraps a graph or a saver so that the test's calls go to its sync methods, or to its async ones."""
    return Awaited if request.param == "async" else lambda target: target


@pytest.fixture
def encrypted():
    return EncryptedSerializer.from_pycryptodome_aes(key=b"sixteen byte key")
