"""The common LangChain messages, to and from the official bytes without pydantic's validation.

A message takes this path only if it is *regular*: of an exact known class, with exactly its fields,
and holding nothing that validation or `model_dump` would change. All else goes to the official code.
"""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

import ormsgpack
import xxhash
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.messages.ai import InputTokenDetails, OutputTokenDetails
from langgraph.checkpoint.serde.jsonplus import EXT_PYDANTIC_V2
from ormsgpack import packb, unpackb
from pydantic import BaseModel

from delta_savers.codec import models, wire
from delta_savers.model.upstream import MSGPACK_OPTIONS

Fields = dict[str, Any]

# With no `default`, packing fails on anything but plain data, which is how irregular contents are found.
_PLAIN = MSGPACK_OPTIONS | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
_SEED = secrets.randbits(64)
_TRAILER = "model_validate_json"
_TEXT = frozenset([str])
_OPTIONAL_TEXT = (str, type(None))
_COMMON = ("content", "additional_kwargs", "response_metadata", "type", "name", "id")
_CALL = ("name", "args", "id", "type")
_TOKENS = ("input_tokens", "output_tokens", "total_tokens")
_TOKEN_DETAILS = {
    "input_token_details": tuple(InputTokenDetails.__annotations__),
    "output_token_details": tuple(OutputTokenDetails.__annotations__),
}


def _regular_call(call: Any) -> bool:
    return (
        type(call) is dict
        and tuple(call) == _CALL
        and type(call["name"]) is str
        and type(call["args"]) is dict
        and _TEXT.issuperset(map(type, call["args"]))
        and type(call["id"]) in _OPTIONAL_TEXT
        and call["type"] == "tool_call"
    )


def _in_order(mapping: Fields, declared: Iterable[str]) -> bool:
    """Validation puts the keys that a TypedDict declares first, and in its order."""
    first = [name for name in declared if name in mapping]
    return list(mapping)[: len(first)] == first


def _regular_details(details: Any, declared: Iterable[str]) -> bool:
    return (
        type(details) is dict
        and all(type(name) is str and type(count) is int for name, count in details.items())
        and _in_order(details, declared)
    )


def _regular_usage(usage: Any) -> bool:
    if type(usage) is not dict or tuple(usage)[:3] != _TOKENS or not all(type(usage[n]) is int for n in _TOKENS):
        return False
    details = [name for name in _TOKEN_DETAILS if name in usage]
    return list(usage)[3:] == details and all(_regular_details(usage[n], _TOKEN_DETAILS[n]) for n in details)


def _regular_ai(fields: Fields) -> bool:
    calls, usage = fields["tool_calls"], fields["usage_metadata"]
    return (
        type(calls) is list
        and (all(map(_regular_call, calls)) if calls else "tool_calls" not in fields["additional_kwargs"])
        and fields["invalid_tool_calls"] == []
        and (usage is None or _regular_usage(usage))
    )


def _regular_tool(fields: Fields) -> bool:
    return type(fields["tool_call_id"]) is str and fields["status"] in ("success", "error")


class _Shape(NamedTuple):
    cls: type[BaseMessage]
    tag: str
    keys: tuple[str, ...]
    regular: Callable[[Fields], bool] = bool

    def fits(self, fields: Any) -> bool:
        return (
            type(fields) is dict
            and tuple(fields) == self.keys
            and (
                type(content := fields["content"]) is str
                or (type(content) is list and all(type(block) in (str, dict) for block in content))
            )
            and type(fields["additional_kwargs"]) is dict
            and type(fields["response_metadata"]) is dict
            and fields["type"] == self.tag
            and type(fields["name"]) in _OPTIONAL_TEXT
            and type(fields["id"]) in _OPTIONAL_TEXT
            and self.regular(fields)
        )


# A class whose fields change in a later langchain-core drops out, and is left to the official code.
SHAPES = {
    shape.cls: shape
    for shape in (
        _Shape(HumanMessage, "human", _COMMON),
        _Shape(SystemMessage, "system", _COMMON),
        _Shape(AIMessage, "ai", (*_COMMON, "tool_calls", "invalid_tool_calls", "usage_metadata"), _regular_ai),
        _Shape(ToolMessage, "tool", (*_COMMON, "tool_call_id", "artifact", "status"), _regular_tool),
    )
    if tuple(shape.cls.model_fields) == shape.keys and not shape.cls.__private_attributes__
}
_BY_NAME = {(cls.__module__, cls.__name__): shape for cls, shape in SHAPES.items()}
PREFIXES = tuple(map(models.prefix, SHAPES))
_FIELDS_SET = {cls: set(shape.keys) for cls, shape in SHAPES.items()}
_NUMBERS = {cls: number for number, cls in enumerate(SHAPES)}
_get_fields, _get_extra = attrgetter("__dict__"), attrgetter("__pydantic_extra__")
_set_fields, _set_fields_set, _set_extra, _set_private = (
    vars(BaseModel)[slot].__set__
    for slot in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
)


def encode(message: Any) -> ormsgpack.Ext | None:
    """The official encoding of a regular message, else None."""
    cls = type(message)
    shape = SHAPES.get(cls)
    if shape is None or message.__pydantic_extra__ or not shape.fits(message.__dict__):
        return None
    try:
        payload = packb((cls.__module__, cls.__name__, message.__dict__, _TRAILER), option=_PLAIN)
    except TypeError:
        return None
    return ormsgpack.Ext(EXT_PYDANTIC_V2, payload)


def may_be(data: bytes, start: int = 0) -> bool:
    """Whether the object at `start` is a pydantic model, as every message is."""
    return wire.ext_code(data, start) == EXT_PYDANTIC_V2


def parse(payload: bytes) -> tuple[type[BaseMessage], Fields] | None:
    """The class and fields of the regular message in a pydantic extension's payload, else None."""
    try:
        # Without OPT_NON_STR_KEYS this reuses key strings, and leaves a message with other keys to the official code.
        module, name, fields, _ = unpackb(payload)
        shape = _BY_NAME.get((module, name))
    except (TypeError, ValueError):
        return None
    return (shape.cls, fields) if shape and shape.fits(fields) else None


def with_own_keys(cls: type[BaseMessage], fields: Fields) -> Fields:
    """An attribute is found faster under the class's own interned names."""
    return dict(zip(SHAPES[cls].keys, fields.values(), strict=True))


def decode(payload: bytes) -> BaseMessage | None:
    if (parsed := parse(payload)) is None:
        return None
    cls, fields = parsed
    message = object.__new__(cls)
    _set_fields(message, fields)
    _set_fields_set(message, _FIELDS_SET[cls].copy())
    _set_extra(message, {})
    _set_private(message, None)
    return message


def build(classes: Sequence[type[BaseMessage]], fields: Iterable[Fields]) -> list[BaseMessage]:
    """Many messages, which take the dicts in `fields` as their own."""
    messages: list[BaseMessage] = list(map(object.__new__, classes))
    deque(map(_set_fields, messages, fields), 0)
    deque(map(_set_fields_set, messages, map(set.copy, map(_FIELDS_SET.__getitem__, classes))), 0)
    deque(map(_set_extra, messages, map(dict.copy, repeat({}))), 0)
    deque(map(_set_private, messages, repeat(None)), 0)
    return messages


def digest(data: bytes | memoryview) -> bytes:
    """Its seed is secret, so that nobody can prepare two texts with one digest."""
    return xxhash.xxh3_128_digest(data, _SEED)


def fingerprint(messages: Sequence[Any]) -> bytes | None:
    """Equal for two runs of messages only if they encode the same; None if that cannot be told quickly.

    Comparing with a kept copy would be no faster, and takes 1 for True and ignores the order of keys.
    """
    classes = set(map(type, messages))
    if not classes <= SHAPES.keys() or any(map(_get_extra, messages)):
        return None
    try:
        fields = packb(list(map(_get_fields, messages)), option=_PLAIN)
    except TypeError:
        return None
    return digest(fields) + bytes(map(_NUMBERS.__getitem__, map(type, messages)))
