"""Long lists of messages, in blocks. A block that was in the last such list is not encoded or decoded again."""

from collections.abc import Callable, Iterator
from typing import Any

import xxhash

from delta_savers.codec import messages, wire
from delta_savers.codec.memo import Memo, Memos, ReadCount
from delta_savers.codec.templates import Template

BLOCK = 32
# A template costs several decodings, and a conversation that is trimmed from the front keeps no block for long.
READS_FOR_A_TEMPLATE = 4
_MESSAGE_BYTES = 1400


Slot = tuple[str, str, str]
"""The thread, namespace and channel where a value belongs. The next value there will be mostly the same."""


def _name(slot: Slot) -> str:
    return f"{slot[1].partition(':')[0]}|{slot[2]}"


def is_long(value: Any) -> bool:
    return type(value) is list and len(value) >= BLOCK and type(value[0]) in messages.SHAPES


def holds_long(data: bytes, start: int) -> bool:
    kind, first = wire.header(data, start)
    return kind is wire.Kind.ARRAY and wire.count(data, start) >= BLOCK and messages.may_be(data, first)


def dump(items: list[Any], slot: Slot, memos: Memos, encode: Callable[[Any], bytes]) -> bytes:
    memo, name = memos.of(slot[0]), _name(slot)
    if (known := memo.blocks.get(name)) is None:
        # Among very many threads a memo is dropped before its second use, so the first keeps nothing.
        memo.blocks[name] = {}
        return encode(items)
    blocks, parts = {}, [wire.array_header(len(items))]
    for start in range(0, len(items), BLOCK):
        block = items[start : start + BLOCK]
        mark = messages.fingerprint(block) if len(block) == BLOCK else None
        if mark is None or (encoded := known.get(mark)) is None:
            encoded = (packed := encode(block))[wire.header(packed)[1] :]
            # A node may have changed a message meanwhile.
            mark = mark if mark and mark == messages.fingerprint(block) else None
        parts.append(encoded)
        if mark:
            blocks[mark] = encoded
    memo.blocks[name] = blocks
    memos.weigh(memo, ("blocks", name), sum(map(len, blocks.values())))
    return b"".join(parts)


def load(data: bytes, start: int, slot: Slot, memos: Memos, decode: Callable[[bytes], Any]) -> list[Any]:
    items: list[Any] = []
    memo, garbage = memos.of(slot[0]), memos.take_garbage(wire.count(data, start))
    decoded_bytes = 0  # a copy's text is its template's
    for block in _blocks(data, start, _name(slot), memos, memo):
        del garbage[-BLOCK:]
        if isinstance(block, Template):
            items += block.copy(decode)
        else:
            items += decode(block)
            decoded_bytes += len(block)
    memos.defer_free(memo, items, decoded_bytes + _MESSAGE_BYTES * len(items))
    return items


def _blocks(data: bytes, start: int, name: str, memos: Memos, memo: Memo) -> Iterator[Template | bytes]:
    """Each block of the list as a template, or else as an array to decode."""
    at, left = wire.header(data, start)[1], wire.count(data, start)
    last = memo.templates.get(name, [])
    blocks: list[Template | ReadCount] = []
    for block in last[: left // BLOCK]:
        if not (isinstance(block, Template) and block.matches(data, at)):
            break
        blocks.append(block)
        at, left = at + block.length, left - BLOCK
        yield block
    unchanged = len(blocks)
    for count, encoded in wire.runs(data, at, left, BLOCK):
        array = wire.array_header(count) + encoded
        if count == BLOCK:
            blocks.append(
                block := _count_read(last[len(blocks)] if len(blocks) < len(last) else (0, 0), array, encoded)
            )
        yield block if count == BLOCK and isinstance(block, Template) else array
    # History is read newest first, and the newest list is the one that the next turn needs.
    if len(blocks) > unchanged:
        memo.templates[name] = blocks
        memos.weigh(memo, ("templates", name), sum(block.size for block in blocks if isinstance(block, Template)))


def _count_read(before: Template | ReadCount, array: bytes, encoded: bytes) -> Template | ReadCount:
    """What to keep of a block, given what was last in its place."""
    if isinstance(before, Template) and before.matches(encoded):
        return before
    digest = xxhash.xxh3_64_intdigest(encoded)
    times = before[1] + 1 if isinstance(before, tuple) and before[0] == digest else 1
    return Template(wire.members(array)) if times >= READS_FOR_A_TEMPLATE else (digest, times)
