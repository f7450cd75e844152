"""The engine's inbox: what other threads hand it between steps."""

import threading
from typing import NamedTuple

from inferq_worker.job import Job


class Arrivals(NamedTuple):
    jobs: list[Job]
    cancelled: list[Job]
    # No longer this worker's: dropped without an event.
    withdrawn: list[Job]


class PendingQueue:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._arrivals = Arrivals([], [], [])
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

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify()

    def take(self) -> Arrivals:
        with self._changed:
            arrivals, self._arrivals = self._arrivals, Arrivals([], [], [])
        return arrivals

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.closed or any(self._arrivals))
