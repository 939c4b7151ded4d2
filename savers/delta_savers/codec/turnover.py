"""Freeing old messages while new ones are built, so that a read does not set off the garbage collector.

CPython starts a collection when containers made outnumber those freed by a few hundred, and a free counts
only against what was made since the last collection. A long list built in one go and freed in one go therefore
causes many, and soon a full one, which costs more than all the decoding. So we keep a reference to the lists
that we hand out. Once no one else holds one, it is freed a block at a time, in step with the next that is built.

No object is ever handed out twice. A wrong guess about who holds a list costs time and nothing else.
"""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

from delta_cache.bounded import Bounded
from delta_cache.process import PerProcess

MAX_LISTS = 32
MAX_BYTES = 128 * 2**20

_MESSAGE_BYTES = 1000


@dataclass(slots=True)
class _Handed:
    thread_id: str
    items: list[Any]
    size: int
    born: float


def _references(handed: _Handed) -> int:
    return sys.getrefcount(handed.items[len(handed.items) // 2])


_OURS_ALONE = _references(_Handed("", [object()], 0, 0))

_handed: PerProcess[Bounded[_Handed]] = PerProcess(partial(Bounded, MAX_BYTES, MAX_LISTS))


def keep(thread_id: str, items: list[Any], encoded_bytes: int, born: float) -> None:
    """`born` is when the oldest of their content was read, which bounds how long they are kept."""
    handed = _Handed(thread_id, items.copy(), encoded_bytes + _MESSAGE_BYTES * len(items), born)
    _handed().set(str(id(handed)), handed)


def spent(length: int) -> list[Any]:
    """About `length` messages that nothing else refers to, for the caller to drop. Empty if there are none."""
    found = _handed().take(lambda old: length / 2 < len(old.items) < length * 2 and _references(old) == _OURS_ALONE)
    return found.items if found else []


def forget(thread_id: str) -> None:
    while _handed().take(lambda handed: handed.thread_id == thread_id):
        pass
