"""Blocks of messages in a form that is quicker to copy than their bytes are to decode."""

from collections import deque
from collections.abc import Callable, Sequence
from operator import itemgetter, setitem
from typing import Any

from delta_savers.codec import messages, wire

_CONTAINER_BYTES = 150
_EMPTY: dict[Any, Any] = {}


def _picker(places: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """There are never exactly one: each message has at least two dicts within it."""
    return itemgetter(*places) if places else tuple


class Template:
    """Each dict and list of the regular messages, held flat, and where each belongs in its parent.

    A copy copies all of them and links them up, so it shares only immutable values with any other.
    """

    __slots__ = (
        "_children",
        "_classes",
        "_dicts",
        "_irregular",
        "_keys",
        "_lists",
        "_parents",
        "digest",
        "length",
        "size",
    )

    def __init__(self, members: Sequence[bytes]) -> None:
        parsed = [
            messages.parse(member[wire.header(member)[1] :]) if messages.may_be(member) else None for member in members
        ]
        regular = list(filter(None, parsed))
        encoded = b"".join(members)
        self.length, self.digest = len(encoded), messages.digest(encoded)
        self._irregular = tuple((place, member) for place, member in enumerate(members) if not parsed[place])
        self._classes = tuple(cls for cls, _ in regular)
        dicts = [messages.with_own_keys(*message) for message in regular]
        lists: list[list[Any]] = []
        links: list[tuple[int, Any, int]] = []
        # A dict's place counts from the front of a copy's containers, and a list's from the back.
        todo: list[tuple[int, Any]] = list(enumerate(dicts))
        for parent, container in todo:
            for key, child in container.items() if parent >= 0 else enumerate(container):
                if type(child) is dict or type(child) is list:
                    group: list[Any] = dicts if type(child) is dict else lists
                    place = len(dicts) if group is dicts else ~len(lists)
                    group.append(child)
                    links.append((parent, key, place))
                    todo.append((place, child))
                    container[key] = None
        # The garbage collector does not track a new dict or a tuple that holds no container.
        self._dicts = tuple(dict(flat.items()) or _EMPTY for flat in dicts)
        self._lists = tuple(map(tuple, reversed(lists)))
        parents, keys, children = zip(*links, strict=True) if links else ((), (), ())
        self._parents, self._children = _picker(parents), _picker(children)
        self._keys: Sequence[Any] = keys
        self.size = self.length + _CONTAINER_BYTES * len(todo)

    def matches(self, data: bytes, start: int = 0) -> bool:
        """Whether this block's bytes are at `start`."""
        return messages.digest(memoryview(data)[start : start + self.length]) == self.digest

    def copy(self, decode: Callable[[bytes], Any]) -> list[Any]:
        """New objects for the block's members. The loops are `map`s so that they run in C."""
        made: list[Any] = [*map(dict.copy, self._dicts), *map(list, self._lists)]
        deque(map(setitem, self._parents(made), self._keys, self._children(made)), 0)
        items: list[Any] = messages.build(self._classes, made)
        for place, member in self._irregular:
            items.insert(place, decode(member))
        return items
