"""Options, config files and the freeze."""

import logging
import subprocess
import sys
import traceback

import pytest

from delta_savers import (
    CheckpointModeReconfigurationError,
    DatabaseConfig,
    InMemorySaver,
    RedisCache,
    SettingError,
    StorageError,
    delta_messages,
    from_config,
    frozen_checkpoint_channel_mode,
    frozen_checkpoint_snapshot_frequency,
    open_saver,
)
from delta_savers.config import load
from tests.support.graphs import Awaited, echo, line, read, talk
from tests.support.servers import Redis, free_port, redis_cluster, wait_until

CLEAN = "database:\n  checkpoint_channel_mode: delta\n  checkpoint_delta:\n    snapshot_frequency: 25\n"
CLUSTER = CLEAN + "  checkpoint_cache:\n    type: redis\n    redis_cluster: true\n    redis_url: {}\n"
BOTH = """
database:
  backend: postgres
  postgres_url: {}
  command_timeout: 10
checkpointer:
  type: postgres
  connection_string: {}
"""


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("REDIS_URL", "DEER_FLOW_CHECKPOINT_CACHE_REDIS_URL"):
        monkeypatch.delenv(name, raising=False)

    def save(text):
        (path := tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(": delta", ": ' Delta'"),
        CLEAN.replace("25", '"25"'),
        CLEAN + "  checkpoint_cache:\n  backend:\n",
        CLEAN + "  echo_sql: true\n  pool_recycle: 1\n  command_timeout: 1\n  checkpoint_graph_cache: {size: 1}\n",
        "models:\n- api_key: $NOT_SET\ncheckpointer:\n" + CLEAN,
        CLEAN + "checkpointer: {type: SQLite, connection_string: ./.deer-flow/data/deerflow.db}",
    ],
)
def test_a_file_as_people_save_it_equals_a_clean_one(saved, text):
    assert load(saved(text)) == load(saved(CLEAN))


@pytest.mark.parametrize("text", ["", "database:\n", "models: []\n"])
def test_a_file_with_no_section_opens_deerflows_sqlite_file(saved, text, tmp_path):
    with from_config(saved(text)) as saver:
        assert saver.status()["location"] == str(tmp_path / ".deer-flow/data/deerflow.db")
        assert (saver.mode, saver.snapshot_frequency, saver.status()["cache"]) == ("full", 10, "memory")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("database: {checkpoint_chanel_mode: delta}", "checkpoint_chanel_mode.*did you mean 'checkpoint_channel_mode'"),
        ("database: {checkpoint_channel_mode: detla}", "checkpoint_channel_mode.*'detla'"),
        ("database: {checkpoint_channel_mode: $HOME}", "no environment variable"),
        ("database: {backend: mysql}", "backend.*'mysql'"),
        ("database: {checkpoint_delta: {snapshot_frequency: 0}}", "snapshot_frequency.*greater than or equal to 1"),
        ("database: {checkpoint_delta: {snapshot_frequency: yes}}", "snapshot_frequency.*a number"),
        ("database: {checkpoint_cache: {ttl: 1}}", "checkpoint_cache.*'ttl'"),
        ("database: {checkpoint_cache: {type: redis}}", "redis_url.*DEER_FLOW_CHECKPOINT_CACHE_REDIS_URL or REDIS_URL"),
        ("database: {checkpoint_retention: {idle: 30}}", "checkpoint_retention.idle.*such as 30d; not '30'$"),
        ("database: {checkpoint_retention: {idle: 6M}}", "checkpoint_retention.idle.*not '6M'"),
        ("database: {checkpoint_retention: {idle: 0d}}", "idle must be .* above zero"),
        ("database: {checkpoint_retention: {keep_last: 0}}", "checkpoint_retention.keep_last"),
        ("database: {checkpoint_retention: {keep_last: yes}}", "keep_last.*a number"),
        ("database: {checkpoint_retention: {keep: 1}}", "did you mean 'keep_last'"),
        ("database: {backend: postgres}", "postgres_url is not set"),
        ("database: {postgres_url: $NOT_SET}", r"postgres_url is \$NOT_SET"),
        ("database: {checkpoint_delta_snapshot_frequency: 5}", "use database.checkpoint_delta.snapshot_frequency"),
        ("checkpointer: {type: sqlite}", "checkpointer.*use the database section"),
        (CLEAN + "checkpointer: {type: memory}", "checkpointer.type is memory, but database.backend is sqlite"),
        (CLEAN + "checkpointer: {type: sqlite}", r"checkpointer.connection_string.*deerflow\.db.*database.sqlite_dir"),
        (CLEAN + "checkpointer: {connection_string: a.db}", "checkpointer.type: Field required"),
        (CLEAN + "checkpointer: sqlite", "checkpointer must hold"),
        (CLEAN + "checkpointer: {type: memory, type: sqlite}", "type is set twice"),
        (BOTH.format("postgres:///a", "postgres:///b"), "checkpointer.connection_string.*database.postgres_url"),
        (
            BOTH.format("postgres:///a", "postgres:///a") + "  postgres_schema: other",
            "checkpointer.postgres_schema.*database.postgres_schema",
        ),
        (CLUSTER.format("redis://127.0.0.1/1"), "redis_url.*database 0"),
        (CLUSTER.format("unix:///redis.sock"), "redis_url.*rediss://"),
        (CLUSTER.format("redis://127.0.0.1?nonsense=1"), "redis_url.*not valid"),
        ("database:\ncheckpoint_channel_mode: delta", "indented"),
        ("databse:\n  checkpoint_channel_mode: delta", "under 'databse'"),
        (CLEAN + "database:\n  backend: sqlite", "line 5: database is set twice"),
        ("database:\n\tbackend: sqlite", "line 2: not valid YAML"),
        ("database:\n  backend:sqlite", "space after each colon"),
        ("- database", "expected sections"),
        ("# caf\xe9\n".encode("latin-1"), "UTF-8"),
    ],
)
def test_a_bad_file_names_the_setting_and_freezes_nothing(saved, text, named):
    with pytest.raises(SettingError, match=named):
        from_config(saved(text))
    assert frozen_checkpoint_channel_mode() is None


def test_postgres_and_redis_come_from_the_environment(saved, new_database, redis_url, monkeypatch):
    postgres = new_database("postgres")
    monkeypatch.setenv("DATABASE_URL", postgres.address)
    monkeypatch.setenv("DEER_FLOW_CHECKPOINT_CACHE_REDIS_URL", redis_url)
    monkeypatch.setenv("REDIS_URL", "not this one")
    more = "  backend: postgres\n  postgres_url: $DATABASE_URL\n  checkpoint_compact: true\n"
    more += "  checkpoint_cache: {type: Redis}"
    with from_config(saved(CLEAN + more)) as saver:
        talk(saver.attach(line(echo)), 2)
        assert (saver.stats()["hits"], saver.status()["cache"], saver.status()["compact"]) == (1, "redis", True)
    assert postgres.sql("SELECT count(*) FROM checkpoints") == [(6,)]


def test_both_sections_may_name_one_database(saved, new_database, monkeypatch):
    postgres = new_database("postgres")
    monkeypatch.setenv("DATABASE_URL", postgres.address)
    with from_config(saved(BOTH.format("$DATABASE_URL", "$DATABASE_URL"))) as saver:
        said = talk(saver.attach(line(echo)), 2)
    assert read(line(echo, checkpointer=postgres.official())) == said
    assert load(saved(BOTH.format("postgresql+asyncpg:///a", "postgres:///a"))).postgres_url.endswith("asyncpg:///a")


def test_a_saver_closes_the_cache_that_its_config_made_and_no_other(saved):
    with Redis() as server:
        path = saved(CLEAN + f"  checkpoint_cache:\n    type: redis\n    redis_url: {server.url}")
        with from_config(path) as saver:
            talk(saver.attach(line(echo)), 2)
            assert len(server.client.client_list()) > 1
        wait_until(lambda: len(server.client.client_list()) == 1, "the cache to disconnect", 10)
        given = RedisCache(f"{server.url}?client_name=given")
        with from_config(path, cache=given) as saver:
            talk(saver.attach(line(echo)), 2, "other")
        assert "given" in [client["name"] for client in server.client.client_list()]
        given.close()


def test_a_config_names_a_redis_cluster_by_one_node_which_may_be_down_at_first(saved, monkeypatch):
    def connections():
        return [client for node in nodes for client in node.client.client_list() if client["name"] == "saver"]

    monkeypatch.setattr("delta_cache.redis.PAUSE_SECONDS", 0)
    with redis_cluster() as nodes:
        nodes[0].stop()
        with from_config(saved(CLUSTER.format(f"{nodes[0].url}?client_name=saver"))) as saver:
            app = saver.attach(line(echo))
            assert talk(app, 2) == read(app)
            assert saver.stats()["errors"] and not saver.stats()["misses"]
            nodes[0].start()
            wait_until(lambda: nodes[0].client.cluster("INFO")["cluster_state"] == "ok", "the node to rejoin")
            wait_until(lambda: talk(app, 1) and any(node.client.dbsize() for node in nodes), "an entry in Redis")
            for name in map(str, range(40)):
                assert talk(Awaited(app), 1, name) == read(app, name)
            assert all(node.client.dbsize() for node in nodes) and connections()
        wait_until(lambda: not connections(), "the cache to disconnect", 10)


def test_no_entries_means_no_cache_layer():
    cache = {"type": "redis", "max_entries": 0}
    saver = from_config({"backend": "memory", "checkpoint_channel_mode": "delta", "checkpoint_cache": cache})
    assert saver.status()["cache"] is None


def test_from_config_freezes_mode_and_cadence():
    InMemorySaver(mode="full")
    assert (frozen_checkpoint_channel_mode(), frozen_checkpoint_snapshot_frequency()) == (None, None)
    assert delta_messages().snapshot_frequency == 10
    config = DatabaseConfig(checkpoint_channel_mode="delta", checkpoint_delta={"snapshot_frequency": 25})
    assert from_config(config).status()["backend"] == from_config(config).status()["backend"] == "memory"
    assert (frozen_checkpoint_channel_mode(), frozen_checkpoint_snapshot_frequency()) == ("delta", 25)
    assert delta_messages().snapshot_frequency == InMemorySaver(mode="delta").snapshot_frequency == 25
    for key, reopen in [
        ("checkpoint_channel_mode", lambda: from_config(DatabaseConfig())),
        ("checkpoint_delta.snapshot_frequency", lambda: InMemorySaver(mode="delta", snapshot_frequency=10)),
    ]:
        with pytest.raises(CheckpointModeReconfigurationError) as error:
            reopen()
        assert str(error.value) == f"{key} is restart-required and cannot change in a running process"


@pytest.mark.parametrize(
    ("url", "options", "named"),
    [
        ("sqlite:///a.db", {"mode": "Delta"}, "mode must be"),
        ("sqlite:///a.db", {"snapshot_frequency": 0}, "snapshot_frequency must be"),
        ("sqlite:///a.db", {"cache": "memcached"}, "cache must be"),
        ("sqlite:///a.db", {"cache": "redis://127.0.0.1?nonsense=1"}, "Redis URL"),
        ("sqlite:///a.db", {"compact": "no"}, "compact must be"),
        ("sqlite:///a.db", {"snapshot_freq": 3}, "did you mean 'snapshot_frequency'"),
        ("sqlite:///a.db", {"retention": 20}, "retention must be a Retention"),
        ("sqlite://a.db", {}, "sqlite:///relative.db"),
        ("mysql://127.0.0.1/db", {}, "scheme 'mysql'"),
        ("a.db", {}, "no scheme"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_created(url, options, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((SettingError, TypeError), match=named):
        open_saver(url, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/db",
        "postgresql://me@127.0.0.1:{port}/db?password=hunter2",
        "postgresql://me:a@hunter2@127.0.0.1:{port}/db",
        "postgresql://me:hunter2/b@127.0.0.1:{port}/db",
        "postgresql://me:hunter2%zz@127.0.0.1:{port}/db",
        "postgresql://me:hunter2@[::1/db",
        "postgress://me:hunter2@127.0.0.1:{port}/db",
    ],
)
def test_an_unreachable_or_malformed_url_never_shows_its_password(url, saved, caplog):
    caplog.set_level(logging.DEBUG, "delta_savers")
    url = url.format(port=free_port())
    section = f"database:\n  backend: postgres\n  postgres_url: {url}\n"
    for call in [
        lambda: open_saver(url),
        lambda: open_saver("memory://", cache=url),
        lambda: from_config(saved(section)),
        lambda: from_config(saved(BOTH.format("postgresql:///other", url))),
        lambda: from_config(saved(CLUSTER.format(url))),
        lambda: from_config(saved(section.replace("url: ", "url: ["))),
        lambda: from_config(saved(section.replace("postgres_url", "postgres_uri"))),
    ]:
        with pytest.raises((SettingError, StorageError)) as error:
            call()
        assert "hunter2" not in "".join(traceback.format_exception(error.value)) + caplog.text
    assert "hunter2" not in repr(load(saved(section)))


def test_status_repr_and_log_show_no_password(new_database, caplog):
    caplog.set_level(logging.INFO, "delta_savers")
    postgres = new_database("postgres")
    postgres.address = f"password=hunter2 {postgres.address}"
    saver = postgres.open(cache=f"redis://:hunter2@127.0.0.1:{free_port()}")
    talk(saver.attach(line(echo)), 2)
    assert saver.stats()["errors"]
    assert "hunter2" not in f"{saver.status()} {saver!r} {saver._settings!r} {caplog.text}"


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["psycopg", "psycopg_pool", "redis", "prometheus_client", "opentelemetry"]))
import delta_savers, delta_savers.cli
delta_savers.open_saver("sqlite:///:memory:", mode="delta", compact=True).health()
for call in (
    lambda: delta_savers.open_saver("postgresql://127.0.0.1/db"),
    lambda: delta_savers.open_saver("memory://", cache="redis://127.0.0.1"),
    lambda: __import__("delta_savers.prometheus"),
):
    try:
        call()
    except ImportError as error:
        print(str(error).partition("pip install ")[2])
"""


def test_a_missing_extra_gives_the_install_command():
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], text=True).split()
    assert printed == [f'"langgraph-checkpoint-delta[{extra}]"' for extra in ("postgres", "redis", "prometheus")]
