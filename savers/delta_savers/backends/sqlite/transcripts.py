"""What is SQLite's own about the table of transcript entries."""

from delta_savers.backends.transcripts import CREATE_ENTRIES, WALKED, SqlTranscripts


class SqliteTranscripts(SqlTranscripts):
    each_walked = f"walk CROSS JOIN {{entries}} WHERE {WALKED}"

    def create(self) -> None:
        self._tx.create_table(CREATE_ENTRIES % "BLOB")
