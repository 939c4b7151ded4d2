"""The parts of the compact format, and what a worker knows of one thread's pieces.

A value is a run of *parts*: literal bytes, and references to pieces. A piece is a run of *atoms*,
written as edits to an earlier piece of the same *chain*. A long text is a piece with one atom.
"""

import hashlib
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

Ref = tuple[int, int]
"""A piece's chain, and its place in that chain."""

Parts = list[Any]

_MAX_LISTS = 48
_MAX_TEXT_BYTES = 48 * 2**20
_TEXT_OVERHEAD = 250
_LARGE_TEXT_BYTES = 2**16
_ATOM_OVERHEAD = 48


class Packed(NamedTuple):
    """A plain blob with its shared parts taken out."""

    type: str
    parts: Parts
    digest: int | None


# Plain tuples: a cold read makes hundreds of each, and named ones would set off the garbage collector.
Piece = tuple[int, int, str, bytes]
"""A piece's chain and place, and its blob's type and data."""

Span = tuple[int, int, int]
"""`chain, after, last`: the pieces of that chain with `after < seq <= last`."""


class PieceBatch(NamedTuple):
    """Pieces to commit with a row, and the older pieces that must still exist for it to be readable."""

    new: tuple[Piece, ...] = ()
    needs: frozenset[Ref] = frozenset()


NO_PIECES = PieceBatch()


class Listing(NamedTuple):
    """A piece, expanded. `weight` is what reading it costs: every byte that its chain had to add."""

    ref: Ref
    atoms: list[bytes]
    size: int
    weight: int


def refs_in(parts: Iterable[Any]) -> list[Ref]:
    return [(part[0], part[1]) for part in parts if type(part) is not bytes]


def _text_name(text: bytes) -> bytes:
    """A large text is found by its digest, which is kept when there is no room for the text itself."""
    return text if len(text) < _LARGE_TEXT_BYTES else hashlib.sha256(text).digest()


class PieceIndex:
    """Pieces whose content this worker has in hand, and so can refer to or skip reading."""

    __slots__ = ("_list_bytes", "_text_bytes", "_text_refs", "lists", "lock", "texts", "tips", "uncommitted")

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.lists: dict[Ref, Listing] = {}
        self.texts: dict[Ref, bytes] = {}
        self._text_refs: dict[bytes, Ref] = {}
        self.uncommitted: dict[Ref, tuple[Piece, set[Ref]]] = {}
        # By namespace, a checkpoint whose whole state is made of pieces that are known here.
        self.tips: dict[str, str] = {}
        self._text_bytes = self._list_bytes = 0

    @property
    def size(self) -> int:
        return self._text_bytes + self._list_bytes

    def find_text(self, text: bytes) -> Ref | None:
        return self._text_refs.get(_text_name(text))

    def add_texts(self, texts: dict[Ref, bytes]) -> None:
        for ref, text in texts.items():
            if ref not in self.texts:
                self._text_refs[_text_name(text)] = ref
                if len(text) <= _MAX_TEXT_BYTES // 2:  # or it would push out all the rest
                    self.texts[ref] = text
                    self._text_bytes += len(text) + _TEXT_OVERHEAD
        while self._text_bytes > _MAX_TEXT_BYTES:
            oldest = self.texts.pop(next(iter(self.texts)))
            if len(oldest) < _LARGE_TEXT_BYTES:
                self._text_refs.pop(oldest, None)
            self._text_bytes -= len(oldest) + _TEXT_OVERHEAD

    def add_list(self, listing: Listing, supersedes: Ref | None) -> None:
        if supersedes:
            self.lists.pop(supersedes, None)
        self.lists[listing.ref] = listing
        if len(self.lists) > _MAX_LISTS:
            # By size, so that a burst of short lists cannot push out the conversation.
            older = list(self.lists.values())[: _MAX_LISTS // 2]
            del self.lists[min(older, key=lambda listing: listing.size).ref]
        # Pieces of one chain hold the same atom objects.
        chains = {known.ref[0]: known.size for known in self.lists.values()}
        self._list_bytes = sum(chains.values()) + sum(
            _ATOM_OVERHEAD * len(known.atoms) for known in self.lists.values()
        )

    def committed(self, batch: PieceBatch) -> None:
        with self.lock:
            for piece in batch.new:
                self.uncommitted.pop(piece[:2], None)
