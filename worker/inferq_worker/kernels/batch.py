"""A step's inputs, in buffers that never move, so that kernel calls can be recorded once."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Extent(IntEnum):
    """The sizes that change from step to step."""

    TOKENS = 0
    SEQUENCES = 1
    SAMPLES = 2
    TABLE_ENTRIES = 3


@dataclass(frozen=True)
class Column:
    """Integers that the host writes and the kernels read."""

    host: NDArray[np.int32]
    device: Tensor


@dataclass(frozen=True)
class Rows:
    """A buffer of activations, of which a step uses the first `extent` rows."""

    data: Tensor
    batch: "Batch"
    extent: Extent

    @property
    def count(self) -> int:
        return int(self.batch.counts.host[self.extent])

    @property
    def used(self) -> Tensor:
        return self.data[: self.count]

    @property
    def count_on_device(self) -> Tensor:
        return self.batch.counts.device[self.extent :]


class Batch:
    """Sequence `s` has the token rows from `starts[s]` up to `starts[s + 1]`, and its blocks are
    listed from `tables[table_starts[s]]`. A slot is `block * block_size + offset in the block`.
    """

    def __init__(
        self, max_tokens: int, max_sequences: int, max_context: int, block_size: int
    ) -> None:
        self.max_context = max_context
        self.block_size = block_size
        self.capacity = {Extent.TOKENS: max_tokens, Extent.SAMPLES: max_sequences}
        table_entries = max_sequences * -(-max_context // block_size)
        sizes = [len(Extent), *[max_tokens] * 3, *[max_sequences + 1] * 3, table_entries]
        self.words = torch.zeros(sum(sizes), dtype=torch.int32)
        (
            self.counts,
            self.token_ids,
            self.positions,
            self.slots,
            self.starts,
            self.table_starts,
            self.sample_rows,
            self.tables,
        ) = (Column(part.numpy(), part) for part in self.words.split(sizes))
