"""Long lists of messages, which are copied from templates and freed in step."""

import gc
import subprocess
import sys
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from benchmarks.workloads import transcript
from delta_cache import bounded, process
from delta_savers import InMemorySaver
from delta_savers.codec import lists, memo
from delta_savers.codec.lists import BLOCK, READS_FOR_A_TEMPLATE
from delta_savers.codec.values import Codec
from tests.conftest import EFFORT
from tests.support import servers
from tests.support.graphs import echo, line, thread

OFFICIAL = JsonPlusSerializer()
SLOT = ("t", "", "messages")
WARM = READS_FOR_A_TEMPLATE + 1


def varied(number):
    name = str(number)
    usage = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3, "input_token_details": {"cache_read": 1}}
    return [
        HumanMessage([{"type": "text", "text": name}, "plain"], id=name),
        AIMessage("", id=name, tool_calls=[{"name": "f", "args": {"a": [[1], {}]}, "id": name}], usage_metadata=usage),
        ToolMessage(name, id=name, tool_call_id=name, artifact={"rows": [{"cells": [number]}]}),
        ToolMessage(name, id=name, tool_call_id=name, artifact={"not plain": {number}}),
        ChatMessage(name, id=name, role="critic", additional_kwargs={"notes": []}),
    ][number % 5]


def mutable_parts(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from mutable_parts(item)
    elif isinstance(value, set):
        yield value
    elif hasattr(value, "model_fields_set"):
        yield value
        yield from mutable_parts([vars(value), value.model_extra, value.model_fields_set])


@pytest.fixture
def built(monkeypatch):
    """The templates that have been made."""
    made, init = [], lists.Template.__init__
    monkeypatch.setattr(lists.Template, "__init__", lambda self, members: (init(self, members), made.append(self))[0])
    return made


def test_no_two_reads_share_anything_mutable(built):
    codec, items = Codec(OFFICIAL), list(map(varied, range(3 * BLOCK + 5)))
    blob = codec.dump(items, "it", SLOT)
    reads = [codec.load(blob, SLOT) for _ in range(WARM + 1)]
    parts = [part for read in reads for part in mutable_parts(read)]
    assert len(built) == 3 and len(set(map(id, parts))) == len(parts)
    for part in parts:
        if isinstance(part, dict | list | set):
            part.clear()
    assert codec.load(blob, SLOT) == items


splices = st.tuples(
    st.integers(0, 4 * BLOCK), st.integers(0, BLOCK + 1), st.integers(0, BLOCK + 1), st.integers(1, WARM)
)


@settings(max_examples=40 * EFFORT)
@given(st.lists(splices, max_size=6))
def test_any_run_of_edits_and_reads_gives_the_official_bytes_and_values(steps):
    codec, items, made, stored = Codec(OFFICIAL), list(map(varied, range(3 * BLOCK))), 3 * BLOCK, []
    for start, removed, added, reads in [(0, 0, 0, WARM), *steps]:
        items[start : start + removed] = map(varied, range(made, made := made + added))
        stored.append((blob := codec.dump(items, "it", SLOT), items.copy()))
        assert blob == OFFICIAL.dumps_typed(items)
        assert all(codec.load(blob, SLOT) == items for _ in range(reads))
    assert all(codec.load(blob, SLOT) == then for blob, then in reversed(stored))


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data + b"\xc0", lambda data: data[:5000]])
def test_templates_do_not_hide_damage(damage):
    codec = Codec(OFFICIAL)
    blob = codec.dump(transcript(BLOCK // 2), "it", SLOT)
    for _ in range(WARM):
        codec.load(blob, SLOT)
    with pytest.raises(ValueError, match="msgpack"):
        codec.load(blob._replace(data=damage(blob.data)), SLOT)


@pytest.mark.parametrize(("window", "templates"), [(None, 4), (4 * BLOCK, 0)])
def test_templates_are_made_once_and_only_for_blocks_that_stay(built, window, templates):
    codec, items = Codec(OFFICIAL), transcript(BLOCK + 7)
    for end in range(4 * BLOCK, len(items)):
        codec.load(codec.dump(items[end - window if window else 0 : end], "it", SLOT), SLOT)
    assert len(built) == templates


@pytest.mark.parametrize(("threads", "kept"), [(4, 4), (5, 0)])
def test_more_threads_in_rotation_than_are_remembered_hold_no_blocks(threads, kept):
    codec, items = Codec(OFFICIAL, memo.Memos(max_threads=4)), transcript(4 * BLOCK)
    for number in [*range(threads)] * 3:
        blob = codec.dump(items, "it", (str(number), "", "messages"))
    assert round(codec.memos._entries().size / len(blob.data)) == kept


def long_thread():
    saver = InMemorySaver(memory_limit="1GB")
    saver.attach(line(echo)).update_state(thread(), {"messages": transcript(200)}, "n0")
    return saver


def messages_of(saver):
    return saver.get_tuple(thread()).checkpoint["channel_values"]["messages"]


def collections():
    return sum(generation["collections"] for generation in gc.get_stats())


def test_reading_a_long_thread_again_does_not_set_off_the_collector(monkeypatch):
    def twenty_reads():
        before = collections()
        for _ in range(20):
            messages_of(saver)
        return collections() - before

    saver, settings_before = long_thread(), (gc.get_threshold(), gc.isenabled(), gc.get_freeze_count())
    twenty_reads()
    in_step = twenty_reads()
    monkeypatch.setattr(memo.Memos, "defer_free", lambda *_: None)
    assert in_step <= 3 and twenty_reads() >= 20
    assert (gc.get_threshold(), gc.isenabled(), gc.get_freeze_count()) == settings_before


def test_messages_that_the_caller_keeps_are_left_alone():
    saver = long_thread()
    whole, some, inner = messages_of(saver), messages_of(saver)[:7], messages_of(saver)[1].tool_calls
    for _ in range(WARM):
        messages_of(saver)
    assert (whole, some, inner) == (transcript(200), transcript(200)[:7], transcript(1)[1].tool_calls)


@pytest.mark.parametrize("end", [lambda saver: saver.delete_thread("t"), InMemorySaver.close], ids=["delete", "close"])
def test_a_delete_or_a_close_frees_the_messages_that_were_handed_out(end):
    saver = long_thread()
    message = weakref.ref(messages_of(saver)[0])
    assert message() is not None
    end(saver)
    assert message() is None


def test_an_idle_worker_frees_them_too(monkeypatch):
    message = weakref.ref(messages_of(saver := long_thread())[0])
    monkeypatch.setattr(bounded, "MAX_AGE_SECONDS", 0.0)
    monkeypatch.setattr(process, "SWEEP_SECONDS", 0.05)
    assert servers.wait_until(lambda: message() is None, "the messages to go")
    assert len(messages_of(saver)) == 800


def test_only_so_many_lists_are_kept():
    saver = long_thread()
    reads = [messages_of(saver) for _ in range(memo.MAX_RETURNED_LISTS + 8)]
    firsts = [weakref.ref(read[0]) for read in reads]
    reads.clear()
    assert sum(first() is not None for first in firsts) == memo.MAX_RETURNED_LISTS


WITHOUT_REFERENCE_COUNTS = """
import sys, weakref
del sys.getrefcount
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from delta_savers.codec.values import Codec
codec, items, slot = Codec(JsonPlusSerializer()), [HumanMessage(str(n)) for n in range(99)], ("t", "", "messages")
blob = codec.dump(items, "it", slot)
print(all(codec.load(blob, slot) == items for _ in range(6)), weakref.ref(codec.load(blob, slot)[0])())
"""


def test_an_interpreter_without_reference_counts_reads_the_same_and_keeps_no_list():
    assert subprocess.check_output([sys.executable, "-c", WITHOUT_REFERENCE_COUNTS], text=True) == "True None\n"
