"""Real Postgres and Redis for the tests and benchmarks.

They come from TEST_POSTGRES_URL and TEST_REDIS_URL, else from testcontainers where a Docker engine
answers, else from local binaries on loopback. Tests that stop or freeze a server always start their own.
"""

import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg
import redis
from psycopg.conninfo import make_conninfo

HOW_TO_GET = (
    "Install postgresql, redis-server and pgbouncer (on Debian: apt-get install postgresql redis-server pgbouncer). "
    "Tests that do not break a server can also use Docker, or TEST_POSTGRES_URL and TEST_REDIS_URL."
)


def binary(name):
    debian = sorted(glob.glob("/usr/lib/postgresql/*/bin"), key=lambda path: float(Path(path).parent.name))
    path = os.pathsep.join([*reversed(debian), os.environ.get("PATH", ""), "/usr/sbin"])
    if not (found := shutil.which(name, path=path)):
        raise RuntimeError(f"{name} was not found. {HOW_TO_GET}")
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        with suppress(psycopg.OperationalError, redis.RedisError, OSError):
            if found := condition():
                return found
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.03)


class Server:
    """A throwaway server on loopback, which keeps its port and data across a restart."""

    stop_signal = signal.SIGTERM
    user = None
    environment = None

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="delta-savers-"))
        if self.user:
            shutil.chown(self.folder, self.user)

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                self.command(), stdout=log, stderr=log, cwd=self.folder, user=self.user, env=self.environment
            )
        wait_until(self.answers, f"{type(self).__name__} (its log is in {self.folder})")

    def stop(self):
        self.process.send_signal(signal.SIGCONT)
        self.process.send_signal(self.stop_signal)
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.folder)


class Postgres(Server):
    stop_signal = signal.SIGINT
    user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root

    def __init__(self, standby_of=None):
        super().__init__()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        make = [binary("initdb"), "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale"]
        if standby_of:
            make = [binary("pg_basebackup"), "-d", standby_of.url, "--write-recovery-conf", "--checkpoint=fast"]
        subprocess.run([*make, "-D", "data", "-N"], check=True, capture_output=True, cwd=self.folder, user=self.user)

    def sql(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    @contextmanager
    def frozen(self, accepting=True):
        """Stops the process of each client's connection. Unless `accepting`, new connections get no answer either."""
        clients = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        pids = [pid for (pid,) in self.sql(clients)] + ([] if accepting else [self.process.pid])

        def send(number):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

        send(signal.SIGSTOP)
        try:
            yield
        finally:
            send(signal.SIGCONT)

    def command(self):
        return [binary("postgres"), "-D", "data", "-p", str(self.port), "-h", "127.0.0.1", "-k", "", "-N", "200"]

    def answers(self):
        with psycopg.connect(self.url, connect_timeout=2):
            return True


class PgBouncer(Postgres):
    stop_signal = signal.SIGTERM

    def __init__(self, behind):
        Server.__init__(self)
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={behind.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )

    def command(self):
        return [binary("pgbouncer"), "pgbouncer.ini"]


class Redis(Server):
    stop_signal = signal.SIGKILL

    def __init__(self, *options):
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)
        self.options = options

    def command(self):
        return [binary("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *self.options]

    def answers(self):
        return listens(self.port) and self.client.ping()


@contextmanager
def redis_cluster():
    with ExitStack() as stack:
        buses = [free_port() for _ in range(3)]
        nodes = [stack.enter_context(Redis("--cluster-enabled", "yes", "--cluster-port", str(bus))) for bus in buses]
        for place, node in enumerate(nodes):
            node.client.execute_command("CLUSTER ADDSLOTS", *range(place * 5462, min((place + 1) * 5462, 16384)))
            node.client.execute_command("CLUSTER MEET", "127.0.0.1", nodes[0].port, buses[0])
        wait_until(lambda: all(n.client.cluster("INFO")["cluster_state"] == "ok" for n in nodes), "the cluster")
        yield nodes


def _docker_answers():
    import docker

    try:
        return docker.from_env(timeout=5).ping()
    except Exception:
        return False


@contextmanager
def postgres_url():
    if url := os.environ.get("TEST_POSTGRES_URL"):
        yield url
    elif _docker_answers():
        from testcontainers.community.postgres import PostgresContainer

        with PostgresContainer("postgres:16", driver=None) as container:
            yield container.get_connection_url()
    else:
        with Postgres() as server:
            yield server.url


@contextmanager
def redis_url():
    if url := os.environ.get("TEST_REDIS_URL"):
        yield url
    elif _docker_answers():
        from testcontainers.community.redis import RedisContainer

        with RedisContainer("redis:7") as container:
            yield f"redis://{container.get_container_host_ip()}:{container.get_exposed_port(6379)}/0"
    else:
        with Redis() as server:
            yield server.url


@contextmanager
def scratch_schema(url):
    """A connection string whose tables go to a new schema, and that schema's name."""
    schema = f"scratch_{uuid.uuid4().hex}"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
    try:
        yield make_conninfo(url, options=f"-csearch_path={schema}"), schema
    finally:
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"DROP SCHEMA {schema} CASCADE")
