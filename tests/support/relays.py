"""A relay on loopback between a saver and a Postgres of the tests, which loses replies."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from psycopg.conninfo import make_conninfo

OUTSIDE_A_TRANSACTION = b"Z\0\0\0\5I"  # the ReadyForQuery message that ends a reply


@contextmanager
def losing_commit_replies(database, port):
    """Yields an address, and a list that grows with each connection that is cut after a commit that added rows."""
    counts, lock = [], threading.Lock()

    def added_rows():
        with lock:
            ((rows,),) = database.sql("SELECT (SELECT count(*) FROM checkpoints) + count(*) FROM checkpoint_writes")
            if added := rows > max(counts, default=0):
                counts.append(rows)
            return added

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as server, suppress(ConnectionError):
                while True:
                    source = select.select([self.request, server], [], [])[0][0]
                    data = source.recv(2**20)
                    if not data or (source is server and data.endswith(OUTSIDE_A_TRANSACTION) and added_rows()):
                        return
                    (self.request if source is server else server).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=[0.01]).start()
        try:
            yield make_conninfo(database.address, port=relay.server_address[1]), counts
        finally:
            relay.shutdown()
