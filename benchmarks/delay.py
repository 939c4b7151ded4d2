"""A loopback relay that adds a delay to each round trip."""

import queue
import socket
import threading
import time
from contextlib import contextmanager, suppress

from benchmarks.measure import SPAWN
from tests.support.servers import free_port

ROUND_TRIP_SECONDS = 0.001


def _relay(port, target, ready):

    def pump(source, sink, delay):
        pending = queue.SimpleQueue()

        def deliver():
            with suppress(OSError):
                while (item := pending.get())[1]:
                    time.sleep(max(item[0] - time.perf_counter(), 0))
                    sink.sendall(item[1])
                sink.shutdown(socket.SHUT_WR)

        threading.Thread(target=deliver, daemon=True).start()
        with suppress(OSError):
            while data := source.recv(1 << 20):
                pending.put((time.perf_counter() + delay, data))
        pending.put((0, b""))

    with socket.create_server(("127.0.0.1", port)) as listener:
        ready.set()
        while True:
            client, server = listener.accept()[0], socket.create_connection(target)
            for source, sink in ((client, server), (server, client)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=pump, args=(source, sink, ROUND_TRIP_SECONDS / 2), daemon=True).start()


@contextmanager
def delayed(host, port):
    """The loopback port on which `host:port` answers a little later."""
    near, ready = free_port(), SPAWN.Event()
    process = SPAWN.Process(target=_relay, args=(near, (host, int(port)), ready), daemon=True)
    process.start()
    ready.wait()
    try:
        yield near
    finally:
        process.kill()
        process.join()
