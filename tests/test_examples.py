"""The gateway, the metrics, and the README's code."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
from prometheus_client import CollectorRegistry

from delta_savers import CheckpointModeMismatchError
from delta_savers.prometheus import SaverCollector
from tests.support.graphs import echo, line, read, talk
from tests.support.servers import free_port, listens, wait_until

ROOT = Path(__file__).parent.parent


@contextmanager
def gateway(config):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "examples.gateway:create_app", "--factory", "--port", str(port)]
    with (
        subprocess.Popen(command, cwd=ROOT, env={**os.environ, "GATEWAY_CONFIG": str(config)}) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        try:
            wait_until(lambda: listens(port), "the gateway")
            yield client
        finally:
            process.terminate()


def test_two_gateways_share_postgres_and_redis_and_a_full_one_answers_409(new_database, redis_url, tmp_path):
    section = {"backend": "postgres", "postgres_url": (postgres := new_database("postgres")).address}
    section["checkpoint_cache"] = {"type": "redis", "redis_url": redis_url}
    for mode in ("delta", "full"):
        (tmp_path / mode).write_text(json.dumps({"database": {**section, "checkpoint_channel_mode": mode}}))
    with ExitStack() as stack:
        *pair, full = (stack.enter_context(gateway(tmp_path / mode)) for mode in ("delta", "delta", "full"))
        for turn in range(7):
            answered = pair[turn % 2].post("/threads/t/runs", json={"message": str(turn)}).json()
        assert len(answered["messages"]) == 14 and answered == pair[1].get("/threads/t/state").json()
        assert "You said: more" in pair[1].post("/threads/t/runs/stream", json={"message": "more"}).text
        for health in (worker.get("/health").json() for worker in pair):
            assert health["status"]["mode"] == "delta" and health["stats"]["hits"] and not health["stats"]["full_walks"]
            assert health["database"]["ok"] and health["cache"]["ok"]
        assert len(pair[0].get("/threads/t/history", params={"limit": 5}).json()) == 5
        detail = "Thread t: Thread requires delta mode; materialize and convert its checkpoints before using full mode."
        for method, route in [("GET", "state"), ("GET", "history"), ("POST", "runs"), ("POST", "runs/stream")]:
            response = full.request(method, f"/threads/t/{route}", json={"message": "x"})
            assert (response.status_code, response.json()) == (409, {"detail": detail})
        assert pair[0].get("/threads/a%00b/state").status_code == 422
        postgres.sql("DROP TABLE checkpoints")
        assert pair[0].get("/health").status_code == 503


def test_prometheus_collector(new_database):
    sqlite, registry = new_database("sqlite"), CollectorRegistry()
    registry.register(SaverCollector(delta := sqlite.open()))
    registry.register(SaverCollector(full := sqlite.open("full"), prefix="old"))
    talk(delta.attach(line(echo)), 3)
    with pytest.raises(CheckpointModeMismatchError):
        read(full.attach(line(echo)))
    names = ["delta_savers_cache_hits_total", "delta_savers_cache_entries", "old_gate_refusals_total"]
    assert list(map(registry.get_sample_value, names)) == [2, 1, 1]
    labels = {"backend": "sqlite", "mode": "delta", "snapshot_frequency": "10", "cache": "memory"}
    assert registry.get_sample_value("delta_savers_info", labels) == 1


def test_the_readmes_example_runs_and_resumes(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    printed = [subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True) for _ in range(2)]
    assert [int(text.split()[0]) for text in printed] == [2, 4]
