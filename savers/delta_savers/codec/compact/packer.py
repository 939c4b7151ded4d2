"""Writing the compact format: finding what a value shares with what its thread has already stored."""

import heapq
from collections.abc import Callable
from typing import Any, TypeVar

import xxhash

from delta_cache.process import unique
from delta_savers.codec import wire
from delta_savers.codec.compact import frames
from delta_savers.codec.compact.pieces import NO_PIECES, Listing, Packed, Parts, PieceBatch, PieceIndex, Ref, refs_in
from delta_savers.codec.wire import MSGPACK, Kind
from delta_savers.model.rows import Blob

T = TypeVar("T")

WORTH_SHARING = 1024

_MANY_MEMBERS = 12
_MAX_DEPTH = 12
_SMALL_MEMBER = 32
_BLOCK = 512
_LONG = 32
_FEW = 8
_MAX_TAIL = 32
_PIECE_COST = 128
# A chain starts again once reading it costs this many times its content.
_MAX_WASTE = 3
# A shorter text compresses far better beside its neighbours than in a piece of its own.
_MAX_GATHERED = 4096


def unshared(blob: Blob) -> Packed:
    """The value with no reference to any piece."""
    return Packed(blob.type, [blob.data], None)


def packed(
    index: PieceIndex,
    encrypt: Callable[[Blob], Blob],
    encode: Callable[[Callable[[Blob], Packed]], T],
    gather: bool = False,
) -> tuple[T, PieceBatch]:
    """Have `encode` pack the values of one write. Store what it made with the batch, then tell `index.committed`.

    With `gather`, a long list that starts a chain keeps its short texts inline. That suits a rewrite, where the writes
    that first held those texts are gone.
    """
    with index.lock:
        packer = _Packer(index, encrypt, gather)
        return encode(packer.pack), packer.batch()


class _Packer:
    def __init__(self, index: PieceIndex, encrypt: Callable[[Blob], Blob], gather: bool) -> None:
        self._index = index
        self._gather = gather
        self._encrypt = encrypt
        self._used: set[Ref] = set()

    def pack(self, blob: Blob) -> Packed:
        if len(blob.data) < WORTH_SHARING:
            return unshared(blob)
        parts = _merged(self._parts(blob.data, 0 if blob.type == MSGPACK else _MAX_DEPTH))
        refs = set(refs_in(parts))
        self._used |= refs
        return Packed(blob.type, parts, xxhash.xxh3_64_intdigest(blob.data) if refs else None)

    def batch(self) -> PieceBatch:
        """The pieces that these values need. One that another write is committing goes with both."""
        if not self._used:
            return NO_PIECES
        uncommitted, reached, todo = self._index.uncommitted, set(), list(self._used)
        while todo:
            if (ref := todo.pop()) not in reached:
                reached.add(ref)
                todo += uncommitted[ref][1] if ref in uncommitted else ()
        new = sorted(reached & uncommitted.keys())
        return PieceBatch(tuple(uncommitted[ref][0] for ref in new), frozenset(reached.difference(new)))

    def _parts(self, data: bytes, depth: int) -> Parts:
        if len(data) < WORTH_SHARING:
            return [data]
        kind, start = wire.header(data)
        if kind is Kind.OTHER or depth >= _MAX_DEPTH:
            return [self._text(data)]
        if kind is Kind.EXT:
            return [data[:start], *self._parts(data[start:], depth + 1)]
        if len(data) < _SMALL_MEMBER * wire.count(data):
            members = [data[at : at + _BLOCK] for at in range(start, len(data), _BLOCK)]
            return [data[:start], *self._list(members, depth)]
        try:
            members = wire.members(data)
        except ValueError:  # an extension of another serializer, which holds something else
            return [self._text(data)]
        if len(members) >= _MANY_MEMBERS * (2 if kind is Kind.MAP else 1):
            return [data[:start], *self._list(members, depth)]
        parts: Parts = []
        done = 0
        for member in members:
            start += len(member)
            if len(member) >= WORTH_SHARING:
                parts += [data[done : start - len(member)], *self._parts(member, depth + 1)]
                done = start
        return [*parts, data[done:]]

    def _text(self, text: bytes) -> Ref:
        if (ref := self._index.find_text(text)) is None:
            ref = self._add(None, 0, [text])
            self._index.add_texts({ref: text})
        return ref

    def _list(self, atoms: list[bytes], depth: int) -> list[Ref]:
        """A long list that grows by a few atoms at a time keeps them in a short chain of their own, its tail.

        They join its main chain many at once, so a cold read has few pieces to replay.
        """
        base, extends = self._closest(atoms)
        if base and extends and len(base.atoms) >= _LONG and (rest := atoms[len(base.atoms) :]):
            tail = self._longest_prefix(rest)
            if len(rest) < (_MAX_TAIL if tail else _FEW):
                return [base.ref, self._piece(rest, tail, True, depth)]
            if tail:
                del self._index.lists[tail.ref]
        return [self._piece(atoms, base, extends, depth)]

    def _piece(self, atoms: list[bytes], base: Listing | None, extends: bool, depth: int) -> Ref:
        if base and extends and len(atoms) == len(base.atoms):
            return base.ref
        size = base.size + sum(map(len, atoms[len(base.atoms) :])) if base and extends else sum(map(len, atoms))
        edits, atoms = _edits(base.atoms, atoms, extends) if base else (list(atoms), atoms)
        weight = _PIECE_COST + sum(len(edit) for edit in edits if type(edit) is bytes)
        if base and weight < size and base.weight + weight <= _MAX_WASTE * size:
            weight += base.weight
        else:
            base, edits, weight = None, list(atoms), _PIECE_COST + size
        inline = _MAX_GATHERED if self._gather and not base and len(atoms) >= _LONG else 0
        packed = [self._atom(e, depth + 1) if type(e) is bytes and len(e) >= inline else e for e in edits]
        ref = self._add(base.ref if base else None, weight, packed)
        self._index.add_list(Listing(ref, atoms, size, weight), base.ref if base and extends else None)
        return ref

    def _longest_prefix(self, atoms: list[bytes]) -> Listing | None:
        known = reversed(self._index.lists.values())
        prefixes = [k for k in known if k.atoms[0] == atoms[0] and k.atoms == atoms[: len(k.atoms)]]
        return max(prefixes, key=lambda prefix: prefix.size, default=None)

    def _atom(self, atom: bytes, depth: int) -> bytes | Parts:
        parts = _merged(self._parts(atom, depth))
        return atom if len(parts) == 1 and type(parts[0]) is bytes else parts

    def _closest(self, atoms: list[bytes]) -> tuple[Listing | None, bool]:
        """The known list that shares most with `atoms`, and whether it is a prefix of them."""
        newest_first = list(reversed(self._index.lists.values()))
        longest = self._longest_prefix(atoms)
        if longest and all(known.size <= longest.size for known in newest_first if known.ref[0] == longest.ref[0]):
            return longest, True
        present = set(atoms)

        def shared(known: Listing, stride: int = 1) -> int:
            return stride * sum(len(atom) for atom in known.atoms[::stride] if atom in present)

        likely = heapq.nlargest(3, newest_first, key=lambda known: shared(known, len(known.atoms) // 16 + 1))
        best = max([*filter(None, [longest]), *newest_first[:2], *likely], key=shared, default=None)
        return best, best is not None and best is longest

    def _add(self, base: Ref | None, weight: int, edits: list[Any]) -> Ref:
        # Random names: workers need no coordination, and a name says nothing about the content.
        ref = (base[0], base[1] + 1 + unique().getrandbits(32)) if base else (unique().getrandbits(63), 1)
        needs = {ref for edit in edits if type(edit) is list for ref in refs_in(edit)}
        blob = self._encrypt(frames.frame([base[1] if base else 0, weight, edits]))
        self._index.uncommitted[ref] = (*ref, *blob), needs | ({base} if base else set())
        return ref


def _edits(old: list[bytes], new: list[bytes], extends: bool) -> tuple[list[Any], list[bytes]]:
    """`new` as ranges `(start, stop)` of `old` and new atoms; and `new` again, holding `old`'s objects."""
    if extends:
        return [(0, len(old)), *new[len(old) :]], old + new[len(old) :]
    places = {atom: place for place, atom in enumerate(old)}
    edits: list[Any] = [(0, 0)]
    atoms = []
    for atom in new:
        last = edits[-1]
        if type(last) is tuple and last[1] < len(old) and old[last[1]] == atom:
            edits[-1] = (last[0], last[1] + 1)
        elif (place := places.get(atom)) is not None:
            edits.append((place, place + 1))
        else:
            edits.append(atom)
        atoms.append(old[edits[-1][1] - 1] if type(edits[-1]) is tuple else atom)
    return edits, atoms


def _merged(parts: Parts) -> Parts:
    merged: Parts = []
    for part in parts:
        if merged and type(part) is bytes and type(merged[-1]) is bytes:
            merged[-1] += part
        elif part:
            merged.append(part)
    return merged
