"""The engine's inbox: what other threads hand it between steps."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from inferq_worker.job import Job

_CLOSED_CHECK_S = 0.1


class Arrivals(NamedTuple):
    jobs: list[Job]
    cancelled: list[Job]
    # No longer this worker's: dropped without an event.
    withdrawn: list[Job]
    # The effects of control messages, in order.
    controls: list[Callable[[], None]]


class PendingQueue:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._arrivals = Arrivals([], [], [], [])
        self.closed = False

    def submit(self, job: Job) -> None:
        with self._changed:
            self._arrivals.jobs.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        with self._changed:
            self._arrivals.cancelled.append(job)
            self._changed.notify()

    def withdraw(self, job: Job) -> None:
        with self._changed:
            self._arrivals.withdrawn.append(job)
            self._changed.notify()

    def apply(self, control: Callable[[], None]) -> None:
        """Has the engine call it between two steps, and waits for that."""
        applied = threading.Event()
        with self._changed:
            self._arrivals.controls.extend((control, applied.set))
            self._changed.notify()
        while not (applied.wait(_CLOSED_CHECK_S) or self.closed):
            pass

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify()

    def take(self) -> Arrivals:
        with self._changed:
            arrivals, self._arrivals = self._arrivals, Arrivals([], [], [], [])
        return arrivals

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.closed or any(self._arrivals))
