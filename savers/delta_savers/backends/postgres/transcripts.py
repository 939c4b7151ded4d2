"""What is Postgres's own about the table of transcript entries."""

from delta_savers.backends.postgres.locks import lock_id
from delta_savers.backends.sql import SqlTx
from delta_savers.backends.store import ThreadLocked
from delta_savers.backends.transcripts import CREATE_ENTRIES, ENTRIES, WALKED, SqlTranscripts


class PostgresTranscripts(SqlTranscripts):
    each_walked = f"walk, LATERAL (SELECT * FROM {{entries}} WHERE {WALKED} OFFSET 0) entry"

    def __init__(self, tx: SqlTx, schema: str) -> None:
        super().__init__(tx)
        self._schema = schema

    def create(self) -> None:
        if self.exist():
            return
        # IF NOT EXISTS does not see a table that another transaction has made and not yet committed.
        if not self._tx.sql("SELECT pg_try_advisory_xact_lock($1::bigint)", lock_id(self._schema, "", ENTRIES))[0][0]:
            raise ThreadLocked
        self._tx.create_table(CREATE_ENTRIES % "BYTEA")
