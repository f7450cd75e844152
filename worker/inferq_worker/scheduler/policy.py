"""How a step's token budget is shared out."""

from collections.abc import Callable
from dataclasses import dataclass

from inferq_worker.scheduler.sequence import Sequence

# Interrupted streams do not wait for a place. Up to this many batches of sequences take turns.
OVERFLOW = 2


@dataclass(frozen=True, slots=True)
class Limits:
    max_batch_size: int
    max_batch_tokens: int
    max_prefill_tokens: int


Shares = list[tuple[Sequence, int]]
# From the decoding sequences and the prefilling ones, each oldest first.
Policy = Callable[[list[Sequence], list[Sequence], Limits], Shares]


def balanced(decoding: list[Sequence], prefilling: list[Sequence], limits: Limits) -> Shares:
    """Decoding first. Then a chunk of the oldest prompt, so none starves, then the shortest."""
    shares = [(sequence, 1) for sequence in decoding[: limits.max_batch_tokens]]
    budget = limits.max_batch_tokens - len(shares)
    for sequence in prefilling[:1] + sorted(prefilling[1:], key=lambda other: other.gap):
        if not budget:
            break
        size = min(sequence.gap, limits.max_prefill_tokens, budget)
        shares.append((sequence, size))
        budget -= size
    return shares
