"""Many instances of one pydantic model. The official decoder vets and imports the class again for each."""

import sys
from collections.abc import Callable
from typing import Any

from langgraph.checkpoint.serde.jsonplus import EXT_PYDANTIC_V2
from ormsgpack import packb
from pydantic import BaseModel


def prefix(cls: type[BaseModel]) -> bytes:
    """What the payload of each of its instances starts with."""
    return packb((cls.__module__, cls.__name__, None, None))[:-2]


class Models:
    """Serves one value. A class is built here only after the official decoder has built it for that value."""

    def __init__(self, official: Callable[[int, bytes], Any]) -> None:
        self._official = official
        self._admitted: dict[bytes, type[BaseModel]] = {}

    def decode(self, payload: bytes, unpack: Callable[[bytes], Any]) -> Any:
        for start, cls in self._admitted.items():
            if payload.startswith(start):
                try:
                    return cls(**unpack(payload)[2])
                except Exception:
                    break  # the official decoder has its own ways with data that no longer validates
        model = self._official(EXT_PYDANTIC_V2, payload)
        cls = type(model)
        named = isinstance(model, BaseModel) and payload.startswith(prefix(cls))
        if named and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls:
            self._admitted[prefix(cls)] = cls
        return model
