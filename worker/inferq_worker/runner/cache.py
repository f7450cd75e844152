"""The memory behind the KV blocks."""

import numpy as np
import torch

from inferq_worker.kernels.interface import LayerCache
from inferq_worker.models.interface import Model


def bytes_per_token(model: Model) -> int:
    itemsize = model.cache.dtype.itemsize
    return 2 * model.cache.layers * _width(model) * itemsize


class KvMemory:
    def __init__(self, model: Model, blocks: int, block_size: int) -> None:
        self._kernels = kernels = model.kernels
        shape = (model.cache.layers, 2, blocks * block_size, _width(model))
        pool = kernels.allocate(shape, model.cache.dtype)
        self.layers = [LayerCache(keys, values) for keys, values in pool]
        self.block_bytes = block_size * bytes_per_token(model)
        # [block, keys or values of a layer, byte]
        self._blocks = (
            pool.view(torch.uint8).view(2 * model.cache.layers, blocks, -1).transpose(0, 1)
        )

    def read(self, blocks: list[int]) -> list[bytes]:
        """Waits for the steps that are under way."""
        self._kernels.wait()
        try:
            return [self._blocks[block].contiguous().cpu().numpy().tobytes() for block in blocks]
        except torch.OutOfMemoryError as error:
            raise MemoryError from error

    def write(self, block: int, content: bytes) -> None:
        source = torch.from_numpy(np.frombuffer(content, np.uint8).copy())
        self._kernels.copy(self._blocks[block], source.view(self._blocks.shape[1:]))


def _width(model: Model) -> int:
    return model.kernels.cache_width(model.cache.kv_heads, model.cache.head_dim)
