"""Logging an outage once when it starts and once when it ends, however many calls it holds up."""

import logging
import threading
import time

logger = logging.getLogger("delta_savers")


class Outages:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._began: float | None = None
        self._retrying: set[int] = set()
        """The threads whose present call has failed at least once."""

    def failed(self, location: str, cause: str) -> None:
        with self._lock:
            self._retrying.add(threading.get_ident())
            if self._began is None:
                self._began = time.monotonic()
                logger.warning("Postgres %s is not answering; retrying: %s", location, cause)

    def finished(self, location: str, answered: bool) -> None:
        """The outage lasts while any call is retrying: a read-only server, for one, answers some calls only."""
        if self._began is not None:
            with self._lock:
                self._retrying.discard(threading.get_ident())
                if answered and not self._retrying and self._began is not None:
                    seconds, self._began = time.monotonic() - self._began, None
                    logger.warning("Postgres %s is answering again, after %.1f s", location, seconds)
