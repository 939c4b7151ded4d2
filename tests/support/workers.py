"""What tests run in other processes.

They come from a fork server that has imported LangGraph already, so starting one takes milliseconds.
"""

import multiprocessing
import resource
import signal

from benchmarks.workloads import WORKLOADS, fingerprint
from delta_savers import PostgresSaver, SqliteSaver, StorageError
from tests.support.databases import Database
from tests.support.graphs import contents, echo, line, long_text, read, say, talk, thread, transcript_state

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__])


def start(function, database, *args):
    """Runs `function(a worker's view of the database, a pipe, *args)`. Returns the process and the pipe's end."""
    here, there = PROCESSES.Pipe()
    process = PROCESSES.Process(
        target=_run, args=(function, (database.kind, database.address, database.compact), there, args)
    )
    process.start()
    there.close()
    return process, here


def _run(function, database, pipe, args):
    function(Database(*database), pipe, *args)


def received(pipe):
    """Everything sent until the process ended."""
    items = []
    try:
        while True:
            items.append(pipe.recv())
    except EOFError:
        return items


def echoing(transcript):
    return line(echo, state=transcript_state()) if transcript else line(echo)


def write_until_killed(database, pipe, name, mode, changes, transcript):
    class Acknowledging(SqliteSaver if database.kind == "sqlite" else PostgresSaver):
        def put(self, *args):
            pipe.send((config := super().put(*args))["configurable"]["checkpoint_id"])
            return config

    changes.watch_sqlite()
    saver = Acknowledging(database.address, mode=mode, compact=database.compact, snapshot_frequency=5)
    talk(saver.attach(echoing(transcript)), 10_000, name, words=long_text)


OPERATIONS = {
    "convert": lambda saver, compact: saver.convert("victim", line(echo)),
    "prune": lambda saver, compact: saver.prune(["victim"], keep_last=2),
    "repack": lambda saver, compact: saver.repack("victim", not compact),
    "delete": lambda saver, compact: saver.delete_thread("victim"),
    "copy": lambda saver, compact: saver.copy_thread("t", "victim"),
}


def operate(database, pipe, operation, changes):
    changes.watch_sqlite()
    OPERATIONS[operation](database.open(), database.compact)


def converse(database, pipe, name, turns):
    pipe.recv()
    app = database.open().attach(line(echo))
    pipe.send(talk(app, turns, name, words=long_text) == read(app, name))


def answer_when_told(database, pipe, message, durability):
    def node(state):
        pipe.send(contents(state))
        pipe.recv()
        return echo(state)

    app = database.open(snapshot_frequency=50).attach(line(node))
    pipe.send(contents(app.invoke(say(message), thread(), durability=durability)))


def fill_the_disk(database, pipe):
    app = database.open().attach(line(echo))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))
    try:
        for turn in range(1000):
            pipe.send(talk(app, 1, start=turn, words=long_text))
    except StorageError as error:
        pipe.send(str(error))


def resume_agent(database, pipe, workload, cache, turn):
    app = database.open(cache=cache).attach(WORKLOADS[workload].build(None))
    pipe.send(fingerprint(app.get_state(thread()).values))
    pipe.send(fingerprint(app.invoke(WORKLOADS[workload].input(turn), thread())))
