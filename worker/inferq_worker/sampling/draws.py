"""The sampling kernels' input and output, one row per token to draw."""

import struct
from array import array

import numpy as np
from numpy.typing import NDArray

from inferq.protocol import MAX_TOP_LOGPROBS, Logprob, TopLogprob

DRAW = np.dtype(
    [
        ("temperature", "f4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("repetition_penalty", "f4"),
        ("top_k", "i4"),
        ("top_logprobs", "i4"),
        ("key_low", "u4"),
        ("key_high", "u4"),
        ("position", "i4"),
        ("lists_start", "i4"),
        ("seen_count", "i4"),
        ("banned_count", "i4"),
    ]
)
FIXED_PART = struct.Struct("=4f2iQ")
MOVING_PART = struct.Struct("=4i")
NO_LOGPROBS = -1

DRAWN = np.dtype(
    [
        ("token", "i4"),
        ("logprob", "f4"),
        ("top_tokens", "i4", MAX_TOP_LOGPROBS),
        ("top_logprobs", "f4", MAX_TOP_LOGPROBS),
    ]
)
# Drawn when the logits are not finite, or every token is banned.
NO_TOKEN = -1

Drawn = NDArray[np.void]


class Draws:
    """A step's `DRAW` rows. Each names its seen tokens, then its banned ones, in `lists`."""

    def __init__(self) -> None:
        self.rows = bytearray()
        self.lists = array("i", [0])

    def __len__(self) -> int:
        return len(self.rows) // DRAW.itemsize

    def table(self) -> NDArray[np.void]:
        return np.frombuffer(self.rows, DRAW)


def read_logprob(row: np.void, top_count: int) -> Logprob:
    tokens, logprobs = row["top_tokens"][:top_count], row["top_logprobs"][:top_count]
    top = [TopLogprob(*pair) for pair in zip(tokens.tolist(), logprobs.tolist(), strict=True)]
    # A vocabulary may have fewer tokens than were asked for.
    top = [entry for entry in top if entry.token_id != NO_TOKEN]
    return Logprob(int(row["token"]), float(row["logprob"]), top)
