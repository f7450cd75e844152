"""Takes entries from the queue, as many as the engine can soon run."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import redis

from inferq.keys import FIELD, GROUP
from inferq_worker.broker.ledger import PROOF_EVENTS, Claim, Ledger
from inferq_worker.broker.link import STREAMS, Link
from inferq_worker.scheduler.policy import OVERFLOW

# Also the longest blocking read, and so the longest wait for a pause to hold.
_RECLAIM_EVERY_S = 0.25
_RECHECK_S = 0.05
# Entries taken at a time. Their size is unknown until they are here.
_BITE = 8
_BYTES_PER_TOKEN = 4


class Capacity(NamedTuple):
    """Requests that can run at once, and prompt tokens that can start soon."""

    places: int
    tokens: int


@dataclass(frozen=True)
class Ability:
    """What decides whether this worker can continue another's request."""

    fingerprint: str
    context: int


class Inbox:
    def __init__(
        self,
        link: Link,
        ledger: Ledger,
        lease_s: float,
        ability: Ability,
        capacity: Callable[[], Capacity],
        deliver: Callable[[Claim, bytes], None],
    ) -> None:
        self._link = link
        self._ledger = ledger
        self._lease_ms = round(lease_s * 1000)
        self._ability = ability
        self._capacity = capacity
        self._deliver = deliver
        self._reclaim_at = 0.0
        self._suspect_waits = False
        self._reading = threading.Lock()

    def run(self) -> None:
        while True:
            held = len(self._ledger)
            if not self._link.persist("read requests", self._read):
                self._ledger.wait_for_drop(held, _RECHECK_S if held else _RECLAIM_EVERY_S)

    def settle(self) -> None:
        """Once the capacity is 0, waits out the read that began before."""
        with self._reading:
            pass

    def _read(self) -> bool:
        """Returns whether it asked Redis for anything."""
        with self._reading:
            claims, capacity = self._ledger.claims(), self._capacity()
            if not capacity.places or any(claim.runs_alone for claim in claims):
                return False
            room = min(_BITE, capacity.places - len(claims))
            if sum(claim.prompt_tokens for claim in claims if claim.unstarted) > capacity.tokens:
                room = 0
            most = min(_BITE, OVERFLOW * capacity.places - len(claims))
            due = time.monotonic() >= self._reclaim_at or (self._suspect_waits and not claims)
            if due and most > 0:
                self._reclaim(room, most, idle=not claims)
            elif room > 0 and not self._suspect_waits:
                self._read_new(room)
            else:
                return False
            return True

    def _reclaim(self, room: int, most: int, idle: bool) -> None:
        taken, suspect_waits = self._link.script(
            "reclaim",
            streams=STREAMS,
            room=room,
            most=most,
            idle=idle,
            lease_ms=self._lease_ms,
            proof=PROOF_EVENTS,
            fingerprint=self._ability.fingerprint,
            context=self._ability.context,
        )
        self._suspect_waits = bool(suspect_waits)
        # Interrupted streams go before new requests, for as long as there are any.
        self._reclaim_at = 0 if taken else time.monotonic() + _RECLAIM_EVERY_S
        for stream, entry, deliveries, payload, verdict in taken:
            suspect, poison = verdict == b"alone", verdict == b"poison"
            self._hold(Claim(stream.decode(), entry.decode(), deliveries, suspect, poison), payload)

    def _read_new(self, room: int) -> None:
        link, prefix = self._link, self._link.keys.prefix
        block_ms = max(1, round((self._reclaim_at - time.monotonic()) * 1000))
        streams = {prefix + stream: ">" for stream in STREAMS}
        try:
            reply = link.redis.xreadgroup(GROUP, link.worker, streams, room, block_ms)
        except redis.ResponseError as error:
            if "NOGROUP" not in str(error):
                raise
            return link.create_groups()
        for key, entries in reply or ():
            for entry, fields in entries:
                claim = Claim(key.decode().removeprefix(prefix), entry.decode())
                self._hold(claim, fields.get(FIELD, b""))
        return None

    def _hold(self, claim: Claim, payload: bytes) -> None:
        # Capped, so that one which is about to be refused keeps no others out.
        claim.prompt_tokens = min(len(payload) // _BYTES_PER_TOKEN, self._ability.context // 2)
        self._ledger.add(claim)
        self._deliver(claim, payload)
