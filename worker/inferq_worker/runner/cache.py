"""The memory behind the KV blocks."""

import numpy as np
import torch

from inferq_worker.kernels.interface import LayerCache
from inferq_worker.models.decoder import Decoder


def bytes_per_token(model: Decoder) -> int:
    itemsize = model.kernels.cache_dtype(model.dtype).itemsize
    return 2 * model.shape.layers * _width(model) * itemsize


class KvMemory:
    def __init__(self, model: Decoder, blocks: int, block_size: int) -> None:
        self._kernels = kernels = model.kernels
        shape = (model.shape.layers, 2, blocks * block_size, _width(model))
        pool = kernels.allocate(shape, kernels.cache_dtype(model.dtype))
        self.layers = [LayerCache(keys, values) for keys, values in pool]
        self.block_bytes = block_size * bytes_per_token(model)
        # [block, keys or values of a layer, byte]
        self._blocks = (
            pool.view(torch.uint8).view(2 * model.shape.layers, blocks, -1).transpose(0, 1)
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


def _width(model: Decoder) -> int:
    return model.kernels.cache_width(model.shape.kv_heads, model.shape.head_dim)
