"""Each `delta-savers` command, timed as a process of its own."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlencode

from psycopg.conninfo import conninfo_to_dict

from benchmarks import savers
from benchmarks.workloads import chat, question

SHAPES = {"10,000 threads": (10_000, 3), "one long thread": (1, 2_000)}

# In this order, so that each finds work to do.
COMMANDS = [
    "status",
    "threads",
    "show 0",
    "threads --where user_id=42",
    "verify",
    "export {folder}/all.threads",
    "migrate {folder}/moved.db",
    "copy 0 copy",
    "delete copy --yes",
    "repack --all --yes",
    "vacuum --yes",
    "convert --all --yes --graph benchmarks.commands:graph",
    "prune --all --yes",
    "expire --older-than 1s --yes",
]


def graph():
    return chat(None, window=40)


def _fill(database, threads, turns):
    with savers.ours(database, mode="delta") as saver:
        app = saver.attach(graph())
        for turn in range(turns):
            app.invoke({"messages": [question(turn)]}, {"configurable": {"thread_id": "0"}})
        for number in range(1, threads):
            saver.copy_thread("0", str(number))


def _url(database):
    if database.store == "sqlite":
        return database.address
    return f"postgresql://?{urlencode(conninfo_to_dict(database.address))}"


def seconds(database, shape):
    _fill(database, *SHAPES[shape])
    program = Path(sys.executable).with_name("delta-savers")
    with tempfile.TemporaryDirectory() as folder:
        for command in COMMANDS:
            name, *arguments = (word.format(folder=folder) for word in command.split())
            start = time.perf_counter()
            subprocess.run([program, name, _url(database), *arguments], check=True, stdout=subprocess.DEVNULL)
            yield time.perf_counter() - start
