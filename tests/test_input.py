"""Users' text is stored and matched exactly, or refused by name before any write."""

import operator
import uuid
from base64 import b64decode, b64encode
from enum import Enum
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver as OfficialMemory
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from delta_savers import InputError
from delta_savers.model import limits
from tests.support.graphs import echo, line, long_text, read, say, talk, thread

AWKWARD = [
    "'",
    '"',
    "a'; DROP TABLE checkpoints; --",
    "%",
    "_",
    "%s",
    "?",
    "{0}",
    "*",
    "[a]",
    "\\",
    "\\u0000",
    "🙂",
    " ",
    "é",
    "e\u0301",
    "a.b",
]


def test_awkward_thread_ids_stay_apart(db, cache):
    saver = db.open(cache=cache)
    app, names = saver.attach(line(echo)), [*AWKWARD, 7, uuid.UUID(int=1), "🙂" * 256]
    for name in names:
        app.invoke(say(str(name)), thread(name))
    assert sorted(info.thread_id for info in saver.threads()) == sorted(map(str, names))
    for name in names:
        assert read(app, thread(name)) == [str(name), f"re:{name}"]
        assert len(list(saver.list(thread(name)))) == 3
        saver.delete_thread(name)
        assert saver.get_tuple(thread(name)) is None


def test_awkward_metadata_is_matched_exactly(db):
    saver = db.open()
    for text in AWKWARD:
        saver.put(thread(), empty_checkpoint(), {"tag": text, text: 1, "nested": {"tag": text}}, {})
    for text in AWKWARD:
        for filter in ({"tag": text}, {text: 1}, {"nested": {"tag": text}}):
            assert [found.metadata["tag"] for found in saver.list(None, filter=filter)] == [text]


def test_a_filter_that_looks_like_a_query_matches_its_own_text_alone(db):
    saver = db.open()
    texts = ["x", "x' OR '1'='1", 'x", "tag": "x', "x%", "x_", "x*", "$.x", "x[0]", "1", "true", "null", "[]", "{}"]
    tags = [*texts, 1, [], {"x": 1}]
    for place, tag in enumerate(tags):
        saver.put(thread(), empty_checkpoint(), {"place": place, "tag": tag, f"key {tag}": "set"}, {})
    for place, text in enumerate(texts):
        assert [found.metadata["place"] for found in saver.list(None, filter={"tag": text})] == [place]
        by_key = [found.metadata["tag"] for found in saver.list(None, filter={f"key {text}": "set"})]
        assert by_key == [tag for tag in tags[::-1] if str(tag) == text]


def test_a_nul_in_a_metadata_value_is_dropped_as_by_the_official_savers(db):
    config = {**thread(user="a\0b"), "metadata": {"title": "\0c\0", "literal": "\\u0000"}}
    for saver in (db.open("full"), OfficialMemory()):
        line(echo, checkpointer=saver).invoke(say("hello"), config)
        saver.put({**config, **thread(checkpoint_ns="", user="a\0b")}, empty_checkpoint(), {"given": "d\0"}, {})
        found = list(saver.list(thread(), filter={"user": "ab", "title": "c", "literal": "\\u0000"}))
        assert [each.metadata.get("given") for each in found] == ["d", None, None, None]


def test_awkward_channel_names(db):
    saver, checkpoint = db.open(), empty_checkpoint()
    checkpoint.update(channel_values={t: [t] for t in AWKWARD}, channel_versions=dict.fromkeys(AWKWARD, 1))
    parent = saver.put(thread(), checkpoint, {}, checkpoint["channel_versions"])
    saver.put_writes(parent, [(text, text) for text in AWKWARD], "task")
    child = {**empty_checkpoint(), "channel_versions": dict.fromkeys(AWKWARD, 2)}
    config = saver.put(parent, child, {"counters_since_delta_snapshot": dict.fromkeys(AWKWARD, (1, 1))}, {})
    found = db.open().get_delta_channel_history(config=config, channels=AWKWARD)
    assert found == {text: {"seed": [text], "writes": [("task", text, text)]} for text in AWKWARD}


def test_state_reads_back_with_its_exact_type(db):
    app = db.open().attach(line(lambda _: None))
    values = [
        "a\0b",
        "",
        "x" * 5000,
        1e20,
        -0.0,
        float("nan"),
        1.0,
        1,
        True,
        None,
        2**63,
        b"\0",
        b"",
        {"\0": [1]},
        *AWKWARD,
    ]
    for value in values:
        app.invoke({"topic": value}, thread())
        app.invoke(say("a\0b"), thread())
        state = (
            db.open().attach(line(echo)).get_state(thread()).values
            if value in values[:2]
            else app.get_state(thread()).values
        )
        assert (repr(state["topic"]), state["messages"][-1].content) == (repr(value), "a\0b")


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (thread("a\0b"), "thread_id holds a NUL"),
        (thread("\ud800"), "thread_id holds a lone surrogate"),
        (thread("x" * 1025), "thread_id is 1,025 bytes long; the limit is 1,024"),
        (thread(None, user="x"), "thread_id is missing"),
        (thread(**{"a\0b": "x"}), "metadata 'a.x00b' holds a NUL"),
        ({**thread(), "metadata": {"score": float("nan")}}, "metadata 'score' cannot be stored"),
    ],
)
def test_a_run_that_cannot_be_stored_is_refused_before_it_starts(db, config, named):
    app = db.open().attach(line(lambda _: pytest.fail("the node ran")))
    with pytest.raises(InputError, match=named):
        app.invoke(say("hello"), config)
    assert not db.dump()


def test_values_and_filters_past_the_limits_are_refused(db, monkeypatch):
    saver = db.open()
    app = saver.attach(line(echo))
    app.invoke({**say("0"), "topic": nested(250)}, thread())
    assert app.get_state(thread()).values["topic"] == nested(250)
    head, before, loop = saver.get_tuple(thread()).config, db.dump(), []
    loop.append(loop)
    for value, named in [(nested(5000), "nested"), (loop, "nested"), (bytes(limits.MAX_VALUE_BYTES + 1), "limit")]:
        with pytest.raises(InputError, match=f"channel 'topic'.*{named}"):
            saver.put_writes(head, [("notes", ["fine"]), ("topic", value)], "task")
    with pytest.raises(InputError, match="filter 'tag' holds a NUL"):
        list(saver.list(None, filter={"tag": "\0"}))
    with pytest.raises(InputError, match="metadata 'tag' cannot be stored"):
        saver.put(head, empty_checkpoint(), {"tag": object()}, {})
    assert db.dump() == before
    assert talk(app, 1, start=1) == read(app)


@pytest.mark.parametrize("mode", ["full", "delta"])
def test_a_channel_named_by_a_string_enum(db, mode):
    name = Enum("Names", {"NOTES": "notes"}, type=str).NOTES
    state = TypedDict("State", {name: Annotated[list[int], operator.add]})
    graph = line(lambda state: {name: [len(state[name])]}, state=state)
    app = db.open(mode, snapshot_frequency=3).attach(graph, [name])
    for _ in range(3):
        live = app.invoke({name: [9]}, thread())
        assert db.open(mode).attach(graph, [name]).get_state(thread()).values == live
    assert live == {"notes": [9, 1, 9, 3, 9, 5]}


@pytest.mark.parametrize("kind", [bytearray, type("Sealed", (bytes,), {})])
def test_a_cipher_that_returns_another_kind_of_bytes(db, kind):
    cipher = SimpleNamespace(
        encrypt=lambda data: ("b64", kind(b64encode(data))), decrypt=lambda _, data: b64decode(data)
    )
    serde = EncryptedSerializer(cipher)
    said = talk(db.open(serde=serde).attach(line(echo)), 7, words=long_text)
    assert read(db.open(serde=serde).attach(line(echo))) == said
