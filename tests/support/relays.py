"""A relay on loopback between a saver and a Postgres of the tests, which loses replies or is slow to answer."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from psycopg.conninfo import make_conninfo

OUTSIDE_A_TRANSACTION = b"Z\0\0\0\5I"  # the ReadyForQuery message that ends a reply


@contextmanager
def relayed(database, port, loses=lambda reply: False, answers=lambda: True):
    """Yields an address. A connection is cut at a reply that it `loses`. Unless it `answers`, a new one is ignored."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            if not answers():
                while self.request.recv(2**20):
                    pass
                return
            with socket.create_connection(("127.0.0.1", port)) as server, suppress(ConnectionError):
                for end in (self.request, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while True:
                    source = select.select([self.request, server], [], [])[0][0]
                    data = source.recv(2**20)
                    if not data or (source is server and loses(data)):
                        return
                    (self.request if source is server else server).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=[0.01]).start()
        try:
            yield make_conninfo(database.address, port=relay.server_address[1])
        finally:
            relay.shutdown()


@contextmanager
def losing_commit_replies(database, port):
    """Yields an address, and a list that grows with each connection that is cut after a commit that changed rows."""

    def rows():
        return database.sql("SELECT (SELECT count(*) FROM checkpoints) + count(*) FROM checkpoint_writes")[0][0]

    def changed_rows(reply):
        with lock:
            if changed := reply.endswith(OUTSIDE_A_TRANSACTION) and (now := rows()) != [at_first, *counts][-1]:
                counts.append(now)
            return changed

    at_first, counts, lock = rows(), [], threading.Lock()
    with relayed(database, port, loses=changed_rows) as address:
        yield address, counts
