"""The statements that SQLite and Postgres have in common."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from pydantic_core import to_json

from delta_savers.backends.store import HIDDEN_IDS, Tx
from delta_savers.codec.compact.pieces import Piece, Ref
from delta_savers.model.keys import Key, Query
from delta_savers.model.rows import Write, to_write

PIECES = "delta_pieces"
AT_KEY = "thread_id = $1 AND checkpoint_ns = $2 AND checkpoint_id = $3"
WRITE_KEY = "thread_id, checkpoint_ns, checkpoint_id, task_id, idx"
REPLACE_WRITE = f"""ON CONFLICT ({WRITE_KEY})
    DO UPDATE SET channel = excluded.channel, type = excluded.type, {{value}} = excluded.{{value}}"""
# Without it Postgres may take the official index on thread_id alone, and read every write of the thread.
IN_KEY_ORDER = "ORDER BY task_id, idx"


def json_list(items: Iterable[Any]) -> str:
    """A list as one parameter, so that its length changes neither the statement nor hits a limit."""
    return to_json(list(items)).decode()


class SqlTx(Tx):
    """Statements here use `$1` for a parameter, and `{name}` for what the dialect fills in.

    `{texts}($1)` is a table of the strings in a JSON list, in a column called `value`.
    """

    _known_tables: dict[str, str] | None = None

    @abstractmethod
    def sql(self, statement: str, *parameters: Any) -> list[Any]: ...

    @abstractmethod
    def sql_many(self, statement: str, parameters: Iterable[Sequence[Any]]) -> None: ...

    @abstractmethod
    def find_tables(self) -> dict[str, str]: ...

    def tables(self) -> dict[str, str]:
        """Each table that holds threads, with its columns other than `thread_id`. The database is asked once."""
        self._known_tables = self._known_tables or self.find_tables()
        return self._known_tables

    def create_table(self, statement: str) -> None:
        self.sql(statement)
        self._known_tables = None

    def where(self, query: Query, after: Key | None) -> tuple[str, list[Any]]:
        terms = {
            "thread_id =": query.thread_id,
            "checkpoint_ns =": query.ns,
            "checkpoint_id =": query.id,
            "checkpoint_id <": query.before,
        }
        given = {term: value for term, value in terms.items() if value is not None}
        clauses = [f"{term} ${number}" for number, term in enumerate(given, 1)]
        if after:
            thread_id, ns, id_ = (f"${len(given) + number}" for number in (1, 2, 3))
            clauses.append(f"checkpoint_id <= {id_}")
            clauses.append(f"(checkpoint_id, thread_id, checkpoint_ns) < ({id_}, {thread_id}, {ns})")
        return " AND ".join(clauses) or "true", [*given.values(), *(after or ())]

    def parents(self, thread_id: str) -> dict[Key, str | None]:
        found = self.sql(
            "SELECT checkpoint_ns, checkpoint_id, parent_checkpoint_id FROM {checkpoints} WHERE thread_id = $1",
            thread_id,
        )
        return {Key(thread_id, ns, checkpoint_id): parent for ns, checkpoint_id, parent in found}

    def metadata(self, key: Key) -> str | None:
        found = self.sql(f"SELECT CAST(metadata AS TEXT) FROM {{checkpoints}} WHERE {AT_KEY}", *key)
        return (found[0][0] or "{}") if found else None

    def writes(self, key: Key, channels: Sequence[str] | None = None) -> list[Write]:
        select = f"SELECT {{task_path}}, task_id, idx, channel, type, {{value}} FROM {{writes}} WHERE {AT_KEY}"
        if channels is None:
            found = self.sql(f"{select} {IN_KEY_ORDER}", *key)
        else:
            wanted = "channel IN (SELECT value FROM {texts}($4))"
            found = self.sql(f"{select} AND {wanted} {IN_KEY_ORDER}", *key, json_list(channels))
        return sorted(to_write(*columns) for columns in found)

    def written(self, thread_id: str) -> list[Key]:
        found = self.sql("SELECT DISTINCT checkpoint_ns, checkpoint_id FROM {writes} WHERE thread_id = $1", thread_id)
        return [Key(thread_id, *columns) for columns in found]

    def put_writes(self, key: Key, writes: Sequence[Write], overwrite: bool = False) -> None:
        only = "" if overwrite else "WHERE excluded.idx < 0"
        self.sql_many(
            f"INSERT INTO {{writes}} ({WRITE_KEY}, task_path, channel, type, {{value}}) "
            f"VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) {REPLACE_WRITE} {only}",
            [(*key, w.task_id, w.idx, w.task_path, w.channel, *w.blob) for w in writes],
        )

    def write_places(self, thread_id: str) -> set[tuple[Key, str, int]]:
        found = self.sql(f"SELECT {WRITE_KEY} FROM {{writes}} WHERE thread_id = $1", thread_id)
        return {(Key(*columns[:3]), columns[3], columns[4]) for columns in found}

    def set_parent(self, key: Key, parent_id: str | None) -> None:
        self.sql(f"UPDATE {{checkpoints}} SET parent_checkpoint_id = $4 WHERE {AT_KEY}", *key, parent_id)

    def delete(self, thread_id: str, keys: Sequence[Key]) -> None:
        self.sql_many(f"DELETE FROM {{checkpoints}} WHERE {AT_KEY}", keys)
        self.sql_many(f"DELETE FROM {{writes}} WHERE {AT_KEY}", keys)

    def delete_tasks(self, key: Key, task_ids: Collection[str]) -> None:
        self.sql_many(f"DELETE FROM {{writes}} WHERE {AT_KEY} AND task_id = $4", [(*key, t) for t in task_ids])

    def delete_thread(self, thread_id: str) -> None:
        for table in self.tables():
            self.sql(f"DELETE FROM {table} WHERE thread_id = $1", thread_id)

    def thread_ids(self, after: str | None, limit: int) -> list[str]:
        # One index probe for each thread, where DISTINCT would read an entry for each checkpoint.
        found = self.sql(
            f"""WITH RECURSIVE found(id, n) AS (
                SELECT min(thread_id), 1 FROM {{checkpoints}} WHERE thread_id {">=" if after is None else ">"} $1
                UNION ALL
                SELECT (SELECT min(thread_id) FROM {{checkpoints}} WHERE thread_id > id), n + 1
                FROM found WHERE id IS NOT NULL AND n < $2
            ) SELECT id FROM found WHERE id IS NOT NULL ORDER BY n""",
            after or "",
            limit,
        )
        return [thread_id for (thread_id,) in found]

    def namespaces(self, thread_ids: Sequence[str]) -> list[tuple[Key, int]]:
        found = self.sql(
            """SELECT thread_id, checkpoint_ns, max(checkpoint_id),
                count(CASE WHEN checkpoint_id NOT LIKE $3 AND checkpoint_id NOT LIKE $4 THEN 1 END)
            FROM {checkpoints} WHERE thread_id BETWEEN $1 AND $2 GROUP BY thread_id, checkpoint_ns""",
            thread_ids[0],
            thread_ids[-1],
            *HIDDEN_IDS,
        )
        return [(Key(*columns[:3]), columns[3]) for columns in found]

    def stray_thread_ids(self) -> list[str]:
        everything = " UNION ".join(f"SELECT thread_id FROM {table}" for table in self.tables())
        return [t for (t,) in self.sql(f"{everything} EXCEPT SELECT thread_id FROM {{checkpoints}} ORDER BY 1")]

    def piece_refs(self, thread_id: str) -> set[Ref]:
        if "{pieces}" not in self.tables():
            return set()
        return set(self.sql("SELECT chain, seq FROM {pieces} WHERE thread_id = $1", thread_id))

    def put_pieces(self, thread_id: str, pieces: Sequence[Piece]) -> None:
        self.sql_many(
            "INSERT INTO {pieces} (thread_id, chain, seq, type, blob) VALUES ($1, $2, $3, $4, $5) "
            "ON CONFLICT DO NOTHING",
            [(thread_id, *piece) for piece in pieces],
        )

    def delete_pieces(self, thread_id: str, refs: Iterable[Ref]) -> None:
        self.sql_many(
            "DELETE FROM {pieces} WHERE thread_id = $1 AND chain = $2 AND seq = $3", [(thread_id, *ref) for ref in refs]
        )
