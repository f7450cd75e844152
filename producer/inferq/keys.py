"""The names of a queue's public keys."""

import re

from inferq.errors import InferqError
from inferq.protocol import ID_PATTERN

GROUP = "workers"
FIELD = b"json"


class Keys:
    def __init__(self, queue: str) -> None:
        if not re.fullmatch(ID_PATTERN, queue):
            raise InferqError(f"the queue name {queue!r} must be 1 to 128 of A-Z a-z 0-9 _ . : -")
        self.queue = queue
        self.prefix = f"inferq:{{{queue}}}:"
        self.requests = f"{self.prefix}requests"
        self.workers = f"{self.prefix}workers"
        self.control = f"{self.prefix}control"
        self.dead = f"{self.prefix}dead"

    def events(self, request_id: str) -> str:
        return f"{self.prefix}events:{request_id}"

    def cancel(self, request_id: str) -> str:
        return f"{self.prefix}cancel:{request_id}"

    def acks(self, message_id: str) -> str:
        return f"{self.prefix}acks:{message_id}"
