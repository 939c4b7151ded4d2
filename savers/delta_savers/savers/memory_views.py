"""`storage`, `writes` and `blobs` of the official memory saver, as live views of our store."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from types import MappingProxyType
from typing import Any, cast

from delta_savers.backends.memory import MemoryStore
from delta_savers.engine.database import Database
from delta_savers.engine.reader import Reader
from delta_savers.lifecycle import operations
from delta_savers.model.errors import UnsupportedError
from delta_savers.model.keys import Key
from delta_savers.model.marker import HIDDEN


class _View(MutableMapping[Any, Any]):
    """Keys can be read and deleted. Values are read-only, so that an edit fails where it would have no effect."""

    def __init__(self, database: Database) -> None:
        self._database, self._store = database, cast(MemoryStore, database.store)

    @abstractmethod
    def _keys(self, thread_id: str) -> list[Any]: ...

    @abstractmethod
    def _value(self, key: Any) -> Any: ...

    @abstractmethod
    def _delete(self, key: Any) -> None: ...

    def __iter__(self) -> Iterator[Any]:
        with self._store.lock():
            return iter([key for thread_id in self._store.threads for key in self._keys(thread_id)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: object) -> bool:
        with self._store.lock():
            return isinstance(key, tuple) and key[0] in self._store.threads and key in self._keys(key[0])

    def __getitem__(self, key: Any) -> Any:
        with self._store.lock():
            if key not in self:
                raise KeyError(key)
            return self._value(key)

    def __delitem__(self, key: Any) -> None:
        """A missing key is no error: deleting from `storage` also takes keys of the other two views."""
        if key in self:
            self._delete(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise UnsupportedError("This mapping can be read and deleted from. To keep the threads, use SqliteSaver.")

    def clear(self) -> None:
        for key in self:
            del self[key]

    def __repr__(self) -> str:
        return repr(dict(self))


class Storage(_View):
    def _keys(self, thread_id: str) -> list[Any]:
        return [thread_id]

    def __contains__(self, key: object) -> bool:
        return str(key) in self._store.threads

    def _value(self, key: Any) -> Mapping[str, Any]:
        def read(reader: Reader) -> Mapping[str, Any]:
            namespaces: dict[str, dict[str, Any]] = defaultdict(dict)
            for record in map(reader.open, reader.tx.rows(list(reader.tx.parents(reader.thread_id)))):
                if HIDDEN not in record.metadata:
                    head = {name: value for name, value in record.head.items() if name != "channel_values"}
                    namespaces[record.key.ns][record.key.id] = dump(head), dump(record.metadata), record.parent_id
            return MappingProxyType({ns: MappingProxyType(found) for ns, found in namespaces.items()})

        dump = self._database.codec.serde.dumps_typed
        return self._database.inspect(str(key), read)

    def _delete(self, key: Any) -> None:
        # Not through the saver, whose `delete_thread` may be an override that deletes from this view.
        operations.delete_thread(self._database, key)


class Writes(_View):
    def _keys(self, thread_id: str) -> list[Any]:
        return list(map(tuple, self._store.tx.written(thread_id)))

    def _value(self, key: Any) -> Mapping[tuple[str, int], Any]:
        found = self._store.tx.writes(Key(*key))
        return MappingProxyType({(w.task_id, w.idx): (w.task_id, w.channel, w.blob, w.task_path) for w in found})

    def _delete(self, key: Any) -> None:
        def delete(reader: Reader) -> None:
            reader.tx.delete_tasks(Key(*key), {write.task_id for write in reader.tx.writes(Key(*key))})

        self._database.change(key[0], delete)


class Blobs(_View):
    def _keys(self, thread_id: str) -> list[Any]:
        namespaces = self._store.threads[thread_id].namespaces
        return [(thread_id, ns, *name) for ns, held in namespaces.items() for name in held.blobs]

    def _held(self, key: Any) -> dict[Any, Any]:
        return self._store.threads[key[0]].namespaces[key[1]].blobs

    def _value(self, key: Any) -> Any:
        return self._held(key)[key[2:]]

    def _delete(self, key: Any) -> None:
        self._database.change(key[0], lambda _: key in self and self._held(key).pop(key[2:]))
