"""The worker's status in `workers`."""

import itertools
import threading
from collections.abc import Callable

import msgspec

from inferq.protocol import WorkerStatus
from inferq_worker.broker.link import Link

_BEAT_EVERY_S = 0.5
_SWEEP_EVERY_BEATS = 20


class Presence:
    def __init__(self, link: Link, lease_s: float, status: Callable[[], WorkerStatus]) -> None:
        self._link = link
        self._lease_ms = round(lease_s * 1000)
        self._status = status
        self._beats = itertools.count()
        self._beating = threading.Lock()
        self._left = threading.Event()

    def run(self) -> None:
        while not self._left.wait(_BEAT_EVERY_S):
            self.publish()

    def publish(self) -> None:
        self._link.persist("publish status", self._beat)

    def leave(self) -> None:
        self._left.set()
        self.publish()

    def _beat(self) -> None:
        # One at a time, or an older status could land on a newer one.
        with self._beating:
            status = None
            if not self._left.is_set():
                fields = msgspec.structs.asdict(self._status())
                del fields["expires_at"]
                status = msgspec.json.encode(fields).decode()
            sweep = status is None or next(self._beats) % _SWEEP_EVERY_BEATS == 0
            self._link.script(
                "heartbeat",
                status=status,
                lease_ms=self._lease_ms,
                streams=self._link.streams,
                sweep=sweep,
            )
