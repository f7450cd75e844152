"""Which KV blocks belong to which sequence."""

from inferq_worker.scheduler.sequence import Sequence


class BlockPool:
    def __init__(self, blocks: int, block_size: int) -> None:
        self.total = blocks
        self.block_size = block_size
        # A stack, so that the pool's memory is touched only as deep as it was ever needed.
        self._free = list(reversed(range(blocks)))

    @property
    def free(self) -> int:
        return len(self._free)

    def missing(self, sequence: Sequence) -> int:
        """The blocks that the sequence still needs for its known tokens."""
        return -(-sequence.known // self.block_size) - len(sequence.blocks)

    def grow(self, sequence: Sequence) -> None:
        sequence.blocks.extend(self._free.pop() for _ in range(self.missing(sequence)))

    def release(self, sequence: Sequence) -> None:
        self._free.extend(reversed(sequence.blocks))
        del sequence.blocks[:]
        sequence.computed = 0
