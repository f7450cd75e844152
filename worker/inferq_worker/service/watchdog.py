"""Tells a hung engine from a busy one."""

import time

from inferq_worker.engine import Engine

# A longer gap between looks means that the whole process was frozen, not the engine.
_MAX_GAP_S = 0.5
_FATAL_AFTER_LEASES = 3


class Watchdog:
    def __init__(self, engine: Engine, lease_s: float) -> None:
        self._engine = engine
        self._lease_s = lease_s
        self._progress = -1
        self._looked_at = time.monotonic()
        self._quiet_s = 0.0

    def look(self) -> None:
        now, progress = time.monotonic(), self._engine.progress()
        if self._engine.idle or progress != self._progress:
            self._quiet_s = 0
        else:
            self._quiet_s += min(now - self._looked_at, _MAX_GAP_S)
        self._progress, self._looked_at = progress, now

    def responsive(self) -> bool:
        return self._quiet_s < self._lease_s / 2

    def hopeless(self) -> bool:
        return self._quiet_s > _FATAL_AFTER_LEASES * self._lease_s
