"""`langgraph dev` on loopback, serving a copy of examples/server."""

import json
import os
import shutil
import sys
from pathlib import Path

import httpx
from langgraph_sdk.client import LangGraphClient

from tests.support.servers import Server, listens

ROOT = Path(__file__).parents[2]
GRAPHS = ("plain", "tools", "deep", "counters")
# Its usage reports and exporters start only if the environment has their keys, so it inherits next to nothing.
INHERITED = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
OFFLINE = {"LANGSMITH_TRACING": "false", "LANGGRAPH_CLI_NO_ANALYTICS": "1", "LANGGRAPH_NO_VERSION_CHECK": "true"}


class DevServer(Server):
    def __init__(self, database, mode):
        """An empty SQLite `database` is moved to where the config file puts it."""
        super().__init__()
        shutil.copytree(ROOT / "examples/server", self.folder, dirs_exist_ok=True, ignore=lambda _, names: _data(names))
        project = json.loads((self.folder / "langgraph.json").read_text())
        project["dependencies"].append(str(ROOT))
        project["graphs"] |= {name: f"tests.support.served:{name}" for name in GRAPHS}
        (self.folder / "langgraph.json").write_text(json.dumps(project))
        section = {"checkpoint_channel_mode": mode, "checkpoint_delta": {"snapshot_frequency": 5}}
        if database.kind == "postgres":
            section |= {"backend": "postgres", "postgres_url": database.address}
        else:
            database.address = str(Path(database.address).with_name("deerflow.db"))
            section |= {"sqlite_dir": str(Path(database.address).parent)}
        self.config = self.folder / "config.yaml"
        self.config.write_text(json.dumps({"database": section}))
        self.environment = {name: os.environ[name] for name in INHERITED if name in os.environ} | OFFLINE

    def command(self):
        options = f"--host 127.0.0.1 --port {self.port} --no-browser --no-reload --n-jobs-per-worker 32"
        return [Path(sys.executable).with_name("langgraph"), "dev", *options.split()]

    def answers(self):
        assert self.process.poll() is None, self.log()
        return listens(self.port)

    def log(self):
        return (self.folder / "log").read_text()

    def client(self):
        # The server drops a connection after it has answered with a 500.
        options = {"trust_env": False, "timeout": 90, "limits": httpx.Limits(max_keepalive_connections=0)}
        return LangGraphClient(httpx.AsyncClient(base_url=f"http://127.0.0.1:{self.port}", **options))


def _data(names):
    """What running the example in place leaves behind."""
    return [name for name in names if name.startswith((".", "deerflow.db"))]
