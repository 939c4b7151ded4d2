"""What is done after an overlap, or through a wrapper, also gives full mode's answer."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from langchain_core.runnables import ensure_config
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, RetryPolicy

from delta_savers import InMemorySaver
from tests.support import workers
from tests.support.databases import STORES
from tests.support.graphs import Paused, State, ask, contents, echo, history, line, read, say, talk, thread
from tests.support.wrappers import plain_walk

CONF, ID = "configurable", "checkpoint_id"
each_durability = pytest.mark.parametrize("durability", ["async", "sync", "exit"])


@pytest.fixture(params=STORES)
def store(request, new_database):
    return new_database(request.param, compact=request.param == "sqlite")


def states(app, ns=""):
    found = app.get_state_history(thread(checkpoint_ns=ns))
    return sorted((contents(s.values), s.next) for s in found if s.metadata["step"] != -2)


def assert_as_in_full_mode(saver, scenario, official=None, namespaces=("",)):
    """`scenario` gets a function that attaches a graph. It returns the app, and what it saw."""
    official = official or OfficialMemory()
    full, expected = scenario(lambda graph: graph.copy({"checkpointer": official}))
    app, found = scenario(saver.attach)
    assert found == expected and saver.verify() == []
    for ns in namespaces:
        assert states(app, ns) == states(app.copy({"checkpointer": plain_walk(saver)}), ns) == states(full, ns) != []


def answer_late(app, durability):
    """Resumes an interrupt after the thread has moved on. Returns the child that this moves to a twin."""
    app.invoke(say("ask"), thread(), durability=durability)
    asked = app.get_state(thread()).config
    app.invoke(say("u2"), thread(), durability="sync")
    child = next(s for s in app.get_state_history(thread()) if s.parent_config == asked)
    app.invoke(Command(resume="late"), asked, durability=durability)
    return child.config


def seen(snapshot):
    tasks = [(task.name, [i.value for i in task.interrupts], contents(task.result or {})) for task in snapshot.tasks]
    return contents(snapshot.values), snapshot.next, tasks, [key for key in snapshot.metadata if key[0] == "_"]


AT_THE_PARENT = {
    "read": lambda app, at: seen(app.get_state(at)),
    "replay": lambda app, at: contents(app.invoke(None, at)),
    "resume": lambda app, at: contents(app.invoke(Command(resume="again"), at)),
    "fork": lambda app, at: contents(app.invoke(say("fork"), at, durability="exit")),
    "update": lambda app, at: contents(app.get_state(app.update_state(at, say("edit"), "n0")).values),
    "end": lambda app, at: contents(app.get_state(app.update_state(at, None, END)).values),
    "copy": lambda app, at: contents(app.get_state(app.update_state(at, None, "__copy__")).values),
}


@pytest.mark.parametrize("action", AT_THE_PARENT.values(), ids=AT_THE_PARENT)
@pytest.mark.parametrize("node", [ask, line(echo, lambda _: say("ask"), ask)], ids=["node", "subgraph"])
def test_a_parent_config_that_names_a_twin_stands_for_the_original(node, action, via):
    def scenario(attach):
        app = attach(line(node))
        parent = app.get_state(answer_late(app, "sync")).parent_config
        outcome = action(via(app), parent)
        places = list(history(app))
        return app, (outcome, places.index(next(app.get_state_history(thread())).parent_config[CONF][ID]))

    assert_as_in_full_mode(InMemorySaver(mode="delta", snapshot_frequency=50), scenario)


def looping(node):
    """Runs `node` three times a turn, so that an exit run has several tasks with one path."""
    builder = StateGraph(State).add_node("n0", node).add_edge(START, "n0")
    return builder.add_conditional_edges("n0", lambda s: END if len(s["messages"]) % 4 == 0 else "n0").compile()


@each_durability
def test_any_checkpoint_can_be_copied_after_an_overlap(store, durability):
    def scenario(attach):
        app = attach(looping(ask))
        talk(app, 1, durability=durability)
        answer_late(app, durability)
        app.invoke(say("ask"), thread(), durability=durability)
        app.invoke(Command(resume="yes", update=say("with it")), thread(), durability=durability)
        originals = [s.config for s in app.get_state_history(thread()) if s.metadata["step"] != -2]
        return app, [read(app, app.update_state(config, None, "__copy__")) for config in originals]

    assert_as_in_full_mode(store.open(snapshot_frequency=50), scenario)


def deep_copy(config):
    """A run's config holds locks and queues, which cannot be copied."""

    def copied(value):
        try:
            return copy.deepcopy(value)
        except TypeError:
            return {key: copied(item) for key, item in value.items()} if isinstance(value, dict) else value

    return copied(config)


COPIES = {
    "as it is": lambda config: config,
    "each section": lambda config: {name: copy.copy(section) for name, section in config.items()},
    "completed": ensure_config,
    "deep": deep_copy,
}


def copying(base, change, **options):
    class Copying(base):
        before = staticmethod(lambda call: None)

        def get_tuple(self, config):
            return super().get_tuple(change(config))

        def put_writes(self, config, writes, task_id, task_path=""):
            self.before("put_writes")
            super().put_writes(change(config), writes, task_id, task_path)

        def put(self, config, checkpoint, metadata, new_versions):
            self.before("put")
            return super().put(change(config), checkpoint, metadata, new_versions)

    return Copying(**options)


def assert_subclass_as_in_full_mode(change, scenario):
    saver = copying(InMemorySaver, change, mode="delta", snapshot_frequency=50)
    assert_as_in_full_mode(saver, scenario, copying(OfficialMemory, change))


@pytest.mark.parametrize("change", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("meanwhile", ["update", "exit", "sync"])
@pytest.mark.parametrize("before", ["put_writes", "put"])
def test_an_update_that_is_overtaken(change, meanwhile, before):
    def scenario(attach):
        app, updates = attach(line(echo)), count()

        def overtake(call):
            if call == before and next(updates) == 0:
                if meanwhile == "update":
                    app.update_state(thread(), say("second"))
                else:
                    app.invoke(say("second"), thread(), durability=meanwhile)

        talk(app, 1)
        app.checkpointer.before = overtake
        return app, read(app, app.update_state(thread(), say("first")))

    assert_subclass_as_in_full_mode(change, scenario)


def overlapped(app, paused, durabilities, meanwhile):
    """A run for each durability waits in a node while `meanwhile` goes by. They then finish in turn."""
    with ThreadPoolExecutor() as pool:
        runs, releases = [], []
        try:
            for number, durability in enumerate(durabilities):
                releases.append(release := threading.Event())
                paused.release = release
                runs.append(pool.submit(app.invoke, say(f"slow{number}"), thread(), durability=durability))
                paused.wait()
            meanwhile()
            return [release.set() or contents(run.result()) for release, run in zip(releases, runs, strict=True)]
        finally:
            for release in releases:
                release.set()


@pytest.mark.parametrize("change", COPIES.values(), ids=COPIES)
def test_a_subclass_that_copies_the_config_keeps_runs_and_updates_apart(change):
    def scenario(attach):
        app = attach(line(paused := Paused()))
        talk(app, 1)
        return app, overlapped(
            app, paused, ["exit", "exit", "sync"], lambda: app.update_state(thread(), say("e"), "n0")
        )

    assert_subclass_as_in_full_mode(change, scenario)


@pytest.mark.parametrize("durabilities", [("sync", "sync"), ("exit", "exit"), ("sync", "exit")], ids=" ".join)
def test_runs_overlap_inside_a_subgraph_that_keeps_its_state(store, durabilities):
    def scenario(attach):
        app = attach(line(line(paused := Paused(), echo, checkpointer=True)))
        talk(app, 1)
        return app, [overlapped(app, paused, durabilities, lambda: talk(app, 1, start=1)), talk(app, 1), read(app)]

    assert_as_in_full_mode(store.open(snapshot_frequency=50), scenario, namespaces=("", "n0"))


@each_durability
@pytest.mark.parametrize("checkpointer", [None, True])
def test_a_subgraph_is_retried_by_the_same_task(store, durability, checkpointer):
    def scenario(attach):
        attempts = count()

        def flaky(state):
            if next(attempts) % 3 < 2:
                raise ConnectionError
            return echo(state)

        inner, policy = line(echo, flaky, echo, checkpointer=checkpointer), RetryPolicy(0, jitter=False)
        app = attach(StateGraph(State).add_node("n0", inner, retry_policy=policy).add_edge(START, "n0").compile())
        return app, [contents(app.invoke(say(text), thread(), durability=durability)) for text in "ab"]

    assert_as_in_full_mode(store.open(snapshot_frequency=50), scenario, namespaces=("", "n0")[: 1 + bool(checkpointer)])


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("own_config", [False, True])
def test_a_node_updates_its_own_thread(store, durability, own_config):
    def scenario(attach):
        def node(state, config):
            at = {**config, CONF: {**config[CONF], "checkpoint_ns": ""}} if own_config else thread()
            for text in ("x", "y") if len(state["messages"]) > 1 else ():
                app.update_state(at, say(text), "n0")
            return echo(state)

        app = attach(line(node))
        return app, [contents(app.invoke(say(text), thread(), durability=durability)) for text in "abc"]

    assert_as_in_full_mode(store.open(snapshot_frequency=50), scenario)


@each_durability
def test_runs_overlap_across_processes(disk, durability):
    saver = disk.open(snapshot_frequency=50)
    app = saver.attach(line(echo))
    talk(app, 1)
    cold, pipes, started = app.copy({"checkpointer": plain_walk(disk.open(cache=None))}), [], []
    for name in "abc":
        pipes.append(workers.start(workers.answer_when_told, disk, name, durability)[1])
        started.append(pipes[-1].recv())
    meanwhile = contents(app.invoke(say("here"), thread(), durability=durability))
    saved = history(cold)
    for pipe in pipes:
        pipe.send(None)
    answers = [workers.received(pipe) for pipe in pipes]
    assert answers == [[[*said, f"re:{name}"]] for said, name in zip(started, "abc", strict=True)]
    after = history(cold)
    assert saved.items() <= after.items() and after == history(app) and saver.verify() == []
    answered = sorted(said for said in map(contents, after.values()) if said and said[-1].startswith("re:"))
    assert [said for said in answered if said != ["0", "re:0"]] == sorted([meanwhile, *(a for (a,) in answers)])


@pytest.mark.parametrize("first", ["sync", "exit", "update"])
def test_a_full_mode_fork_goes_on_in_delta_mode_without_the_other_branchs_writes(store, first):
    graph = line(lambda state: {"notes": [state["messages"][-1].content]} if state.get("topic") else echo(state))
    full = store.open("full").attach(graph)
    full.invoke({**say("noted"), "topic": True}, thread())
    before_note = list(full.get_state_history(thread()))[1].config
    full.invoke({**say("fork"), "topic": False}, before_note)
    app = store.open(snapshot_frequency=50).attach(graph, ("messages", "notes"))
    if first == "update":
        app.update_state(thread(), say("edit"))
    app.invoke({**say("mine"), "topic": True}, thread(), durability="exit" if first == "exit" else "sync")
    cold = app.copy({"checkpointer": plain_walk(store.open(cache=None))})
    assert cold.get_state(thread()).values["notes"] == ["mine"] and history(cold) == history(app)
    assert app.checkpointer.verify() == []
