"""Threads that a worker cannot do without."""

import threading
from collections.abc import Callable

import structlog

from inferq.errors import InferqError

log = structlog.get_logger()


class VitalThreads:
    """Remembers the first that dies. They are daemons, so a stuck one cannot block the exit."""

    def __init__(self) -> None:
        self.failure: str | None = None

    def start(self, name: str, target: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=self._guard, args=(name, target), name=name, daemon=True)
        thread.start()
        return thread

    def _guard(self, name: str, target: Callable[[], None]) -> None:
        try:
            target()
        except InferqError as error:
            self.failure = self.failure or str(error)
        except BaseException as error:
            log.error("a thread died", thread=name, exc_info=error)
            self.failure = self.failure or f"the {name} thread died of {type(error).__name__}"
