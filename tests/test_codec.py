"""The fast serializer gives what the official one gives, for every value."""

import collections
import dataclasses
import datetime
import enum
import uuid

import msgpack
import ormsgpack
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from langchain_core import messages as m
from langgraph.checkpoint.serde.event_hooks import register_serde_event_listener
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel, field_validator

from delta_savers.codec import messages
from delta_savers.codec.lists import BLOCK, READS_FOR_A_TEMPLATE
from delta_savers.codec.values import Codec
from delta_savers.model.rows import Blob
from delta_savers.model.upstream import DeltaSnapshot
from tests.conftest import EFFORT
from tests.support.strategies import builds

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")

OFFICIAL = JsonPlusSerializer()
SLOT = ("t", "", "messages")


class Colour(enum.StrEnum):
    RED = "red"


class Model(BaseModel):
    n: int


class Checked(Model):
    when: object = None

    @field_validator("n")
    @classmethod
    def doubled(cls, n):
        assert n >= 0
        return 2 * n


@dataclasses.dataclass
class Point:
    x: int


class Subclass(m.AIMessage):
    pass


text = st.text(max_size=5)
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats() | text | st.binary(max_size=3)
odd = st.sampled_from(
    [
        Colour.RED,
        Model(n=1),
        Point(1),
        {1},
        (1, 2),
        uuid.UUID(int=1),
        datetime.datetime(2020, 1, 1),
        collections.OrderedDict(a=1),
        "\ud800",
        m.HumanMessage("inner"),
    ]
)
values = st.recursive(
    scalars | odd,
    lambda v: st.lists(v, max_size=3) | st.dictionaries(text | st.integers(0, 3), v, max_size=3),
    max_leaves=4,
)
mappings = st.just({}) | st.dictionaries(text, values, max_size=2)
calls = st.fixed_dictionaries({"name": text, "args": mappings, "id": st.none() | text})
details = st.dictionaries(st.sampled_from(["audio", "cache_read", "reasoning", "other"]), st.integers(0, 9))
usage = st.fixed_dictionaries(
    dict.fromkeys(["input_tokens", "output_tokens", "total_tokens"], st.integers(0, 9)),
    optional={"input_token_details": details, "output_token_details": details},
)
common = {
    "content": text | st.lists(text | mappings, max_size=2),
    "additional_kwargs": mappings,
    "response_metadata": mappings,
    "name": st.none() | text,
    "id": st.none() | text,
}
raw_calls = st.just({"tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]})
built = st.one_of(
    builds(m.HumanMessage, **common),
    builds(m.SystemMessage, **common),
    builds(m.AIMessage, tool_calls=st.lists(calls, max_size=2), usage_metadata=st.none() | usage, **common),
    builds(m.ToolMessage, tool_call_id=text, artifact=values, status=st.sampled_from(["success", "error"]), **common),
    builds(m.AIMessage, text, additional_kwargs=raw_calls),
    builds(m.HumanMessage, text, surprise=values),
    builds(Subclass, text),
    builds(m.AIMessageChunk, text),
    builds(m.RemoveMessage, text),
)
FIELDS = sorted({*m.AIMessage.model_fields, *m.ToolMessage.model_fields, "surprise"})
edits = st.one_of(
    st.tuples(st.sampled_from(FIELDS), values),
    st.tuples(st.just("usage_metadata"), usage | usage.map(lambda u: dict(sorted(u.items(), key=lambda i: len(i[0]))))),
    st.tuples(st.sampled_from(["tool_calls", "invalid_tool_calls"]), st.lists(calls, max_size=1)),
    st.tuples(st.just("additional_kwargs"), raw_calls),
)


def edited(message, edit):
    setattr(message, *edit)
    return message


any_message = built | st.builds(edited, built, edits)


def exactly(value):
    """Equal only for values of the same types, in the same order, with the same pydantic bookkeeping."""
    if isinstance(value, BaseModel):
        state = value.__getstate__()
        return type(value), sorted(state.pop("__pydantic_fields_set__")), exactly(state)
    if isinstance(value, dict):
        return [(repr(key), exactly(item)) for key, item in value.items()]
    return (type(value), list(map(exactly, value))) if isinstance(value, list | tuple) else repr(value)


def assert_loads_the_same(codec, blob):
    expected = exactly(OFFICIAL.loads_typed(blob))
    reads = READS_FOR_A_TEMPLATE + 1 if len(blob[1]) > 32 * BLOCK else 1
    assert [exactly(codec.load(Blob(*blob), SLOT)) for _ in range(reads)] == [expected] * reads


def assert_same(codec, value):
    try:
        expected = OFFICIAL.dumps_typed(value)
    except TypeError:
        with pytest.raises(TypeError):
            codec.dump(value, "it", SLOT)
    else:
        # The second dump of a long list keeps its blocks, and the third uses them.
        assert [codec.dump(value, "it", SLOT) for _ in range(3)] == [expected] * 3
        assert_loads_the_same(codec, expected)


def padded(items):
    return [m.HumanMessage("padding", id=str(n)) for n in range(BLOCK - len(items))] + items


@settings(max_examples=600 * EFFORT)
@given(any_message | values)
def test_one_value(value):
    assert_same(Codec(OFFICIAL), value)


@settings(max_examples=300 * EFFORT)
@given(st.lists(any_message, min_size=1, max_size=4), edits, st.booleans())
def test_a_long_list_before_and_after_an_edit(items, edit, snapshot):
    codec, wrap = Codec(OFFICIAL), DeltaSnapshot if snapshot else list
    assert_same(codec, wrap(items := padded(items)))
    if isinstance(items[-1], m.BaseMessage):
        edited(items[-1], edit)
    assert_same(codec, wrap(items))
    assert_same(codec, wrap(items[1:]))


@settings(max_examples=400 * EFFORT)
@given(built, st.sets(st.sampled_from(FIELDS), max_size=2), st.booleans())
def test_older_stored_shapes(message, dropped, reverse):
    fields = {key: value for key, value in message.model_dump().items() if key not in dropped}
    fields = dict(reversed(fields.items())) if reverse else fields
    if "id" in fields:  # without one, each load makes up another
        payload = OFFICIAL.dumps_typed([type(message).__module__, type(message).__name__, fields, "x"])[1]
        assert_loads_the_same(Codec(OFFICIAL), ("msgpack", ormsgpack.packb([ormsgpack.Ext(5, payload)] * BLOCK)))


models = st.one_of(
    st.builds(Model, n=st.integers(0, 9)),
    st.builds(Checked.model_construct, n=st.integers(-2, 9) | text, when=values),
    any_message,
)


@settings(max_examples=200 * EFFORT)
@given(st.lists(models, min_size=1, max_size=5), st.sampled_from([True, None, [Model], [Checked, Colour]]))
def test_a_long_list_of_other_models_under_any_allowlist(items, allowed):
    serde = JsonPlusSerializer(allowed_msgpack_modules=allowed)
    try:
        blob = serde.dumps_typed(items * BLOCK)
    except TypeError:
        reject()
    expected, codec = exactly(serde.loads_typed(blob)), Codec(serde)
    for _ in range(READS_FOR_A_TEMPLATE + 1):
        assert exactly(codec.load(Blob(*blob), SLOT)) == expected


def test_each_read_shows_the_official_decoder_each_class():
    codec, blob, events = Codec(OFFICIAL), Blob(*OFFICIAL.dumps_typed([Model(n=1), Checked(n=1)] * BLOCK)), []
    unregister = register_serde_event_listener(events.append)
    try:
        for _ in range(2):
            codec.load(blob, SLOT)
    finally:
        unregister()
    assert [event["name"] for event in events] == ["Model", "Checked"] * 2


@pytest.mark.parametrize(
    ("before", "after"), [(1, True), (1, 1.0), (0.0, -0.0), ({"a": 1, "b": 2}, {"b": 2, "a": 1}), ("red", Colour.RED)]
)
def test_an_edit_to_an_equal_value_is_still_an_edit(before, after):
    codec, items = Codec(OFFICIAL), padded([m.ToolMessage("", tool_call_id="1", artifact=before)])
    assert_same(codec, items)
    items[-1].artifact = after
    assert_same(codec, items)


def test_the_usual_messages_take_the_fast_path():
    usage = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3, "input_token_details": {"cache_read": 1}}
    for message in [
        m.SystemMessage("s"),
        m.HumanMessage([{"type": "image", "base64": "abc"}]),
        m.AIMessage("", tool_calls=[{"name": "f", "args": {"a": [1]}, "id": "1"}], usage_metadata=usage),
        m.ToolMessage("r", tool_call_id="1", artifact={"rows": 2}),
    ]:
        assert messages.decode(
            msgpack.unpackb(ormsgpack.packb(messages.encode(message))).data
        ) and messages.fingerprint([message])
