"""A sequence, and a step's share of it."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple


class Sequence:
    """Tokens known and tokens computed. Prefill, decoding and recomputing all close that gap."""

    __slots__ = (
        "awaited",
        "blocks",
        "computed",
        "max_length",
        "preemptions",
        "prompt_length",
        "tokens",
    )

    def __init__(self, prompt: Iterable[int], max_tokens: int) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + max_tokens
        self.computed = 0
        # Tokens that a planned step will draw. The device has them before the host does.
        self.awaited = 0
        self.blocks = array("i")
        self.preemptions = 0

    @property
    def known(self) -> int:
        return len(self.tokens) + self.awaited

    @property
    def gap(self) -> int:
        """The tokens to compute before the next draw. The last token is never computed."""
        known = len(self.tokens) + self.awaited
        return known - self.computed if known < self.max_length else 0

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def receive(self, token: int) -> None:
        self.tokens.append(token)
        self.awaited -= 1


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    size: int
    samples: bool


Step = list[Chunk]
