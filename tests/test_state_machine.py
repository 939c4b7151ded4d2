"""Whatever is done to a thread, each of its checkpoints reads as it does on the official saver in full mode."""

import os
import random
from collections import Counter
from contextlib import closing
from itertools import islice

import pytest
import redis

from delta_savers.graph import attach
from tests.conftest import LONG, needs
from tests.machine import sides
from tests.machine.graph import build
from tests.machine.rules import Machine
from tests.machine.steps import Steps

STEPS = 16
LONG_LIST = 100


@pytest.fixture
def flush_redis(cache, request):
    if cache in (None, "memory"):
        yield None
        return
    with redis.Redis.from_url(request.getfixturevalue("redis_url")) as client:
        yield lambda: [client.delete(key) for key in client.keys(f"{cache.key_prefix}*")]


@pytest.mark.timeout(0 if LONG else 300)
def test_delta_answers_equal_full_answers(db, cache, flush_redis, request):
    assert longest_list_in_examples(2, LONG_LIST, request, db, cache, flush_redis) > LONG_LIST


@needs("langgraph", "1.3")
@pytest.mark.timeout(0 if LONG else 300)
def test_transcripts_read_as_on_the_official_memory_saver(db, request, monkeypatch):
    """Messages are a transcript in each graph and subgraph. Our other channels are delta."""
    from langgraph.channels.transcript import TranscriptChannel

    def transcribed(nodes):
        for each in attach.graphs(graph := build(nodes)):
            each.channels["messages"] = TranscriptChannel(list)
        return graph

    monkeypatch.setattr(sides, "build", transcribed)
    monkeypatch.setattr(sides.Ours, "other_readers", lambda _: {})  # none of them has `get_transcript`
    assert longest_list_in_examples(1, 3, request, db, "memory") > 3


def longest_list_in_examples(examples, pasted, request, db, cache, flush_redis=None):
    steps = Steps(random.Random(request.node.name + os.environ.get("SEED", "")))
    tally, longest = Counter(), 0
    for example in range(int(os.environ.get("EXAMPLES", 60 if LONG else examples))):
        frequency, taken = steps.deal([1, 2, 3, 7, 1000]), []
        with closing(Machine(db, cache, frequency, flush_redis)) as machine:
            try:
                for step in islice(steps.of(machine, pasted=0 if example % 2 else pasted), STEPS):
                    taken.append(step)
                    machine.step(*step)
            except Exception as error:
                error.add_note(f"With snapshot_frequency={frequency}, after these calls of Machine.step: {taken}")
                raise
        tally += machine.tally + Counter(steps=STEPS)
        longest = max(longest, machine.longest)
    print(dict(tally), f"longest list: {longest}")
    assert tally["progress"] >= tally["steps"] * 0.4
    return longest
