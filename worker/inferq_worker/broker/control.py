"""Reads control messages, in order, and answers each."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import structlog

from inferq.keys import FIELD
from inferq.protocol import Ack, Control
from inferq_worker.broker.link import Link
from inferq_worker.intake.parsing import read_label

log = structlog.get_logger()

_BLOCK_MS = 2000

# Carries out a message, and says what it did.
Handler = Callable[[], str]


class _Address(msgspec.Struct):
    worker: str | None = None


class ControlReader:
    """Messages from before the worker's start are not for it."""

    def __init__(self, link: Link, retention_s: float, handlers: Mapping[str, Handler]) -> None:
        self._link = link
        self._retention_ms = max(1, round(retention_s * 1000))
        self._handlers = handlers
        newest = link.persist(
            "read control", lambda: link.redis.xrevrange(link.keys.control, count=1)
        )
        self._position = newest[0][0] if newest else b"0"
        self.answering = threading.Lock()

    def run(self) -> None:
        while True:
            for _, entries in self._link.persist("read control", self._read) or ():
                for self._position, fields in entries:
                    with self.answering:
                        self._handle(fields.get(FIELD, b""))

    def _read(self) -> Any:
        return self._link.redis.xread({self._link.keys.control: self._position}, 100, _BLOCK_MS)

    def _handle(self, payload: bytes) -> None:
        message_id = read_label(payload)[0] or self._position.decode()
        try:
            if msgspec.json.decode(payload, type=_Address).worker not in (None, self._link.worker):
                return None
            op = msgspec.json.decode(payload, type=Control).op
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            return self._answer(message_id, False, f"not a control message that I know: {error}")
        if op not in self._handlers:
            return self._answer(
                message_id, False, f"op: must be one of {', '.join(self._handlers)}"
            )
        return self._answer(message_id, True, self._handlers[op]())

    def _answer(self, message_id: str, ok: bool, message: str) -> None:
        log.info("control message", id=message_id, ok=ok, outcome=message)
        ack = msgspec.json.encode(Ack(worker=self._link.worker, ok=ok, message=message)).decode()
        self._link.persist(
            "acknowledge",
            lambda: self._link.script(
                "acknowledge", id=message_id, ack=ack, retention_ms=self._retention_ms
            ),
        )
