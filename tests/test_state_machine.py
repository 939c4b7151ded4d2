"""Whatever is done to a thread, each of its checkpoints reads as it does on the official saver in full mode."""

import os
import random
from collections import Counter
from contextlib import closing
from itertools import islice

import pytest
import redis

from tests.conftest import LONG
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
    steps = Steps(random.Random(request.node.name + os.environ.get("SEED", "")))
    tally, longest = Counter(), 0
    for example in range(int(os.environ.get("EXAMPLES", 60 if LONG else 2))):
        frequency, taken = steps.deal([1, 2, 3, 7, 1000]), []
        with closing(Machine(db, cache, frequency, flush_redis)) as machine:
            try:
                for step in islice(steps.of(machine, pasted=0 if example % 2 else LONG_LIST), STEPS):
                    taken.append(step)
                    machine.step(*step)
            except Exception as error:
                error.add_note(f"With snapshot_frequency={frequency}, after these calls of Machine.step: {taken}")
                raise
        tally += machine.tally + Counter(steps=STEPS)
        longest = max(longest, machine.longest)
    print(dict(tally), f"longest list: {longest}")
    assert tally["progress"] >= tally["steps"] * 0.4
    assert longest > LONG_LIST
