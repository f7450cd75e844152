"""The memory behind the KV blocks."""

from inferq_worker.kernels.interface import LayerCache
from inferq_worker.models.decoder import Decoder


def bytes_per_token(model: Decoder) -> int:
    itemsize = model.kernels.cache_dtype(model.dtype).itemsize
    return 2 * model.shape.layers * _width(model) * itemsize


def allocate_cache(model: Decoder, tokens: int) -> list[LayerCache]:
    shape = (model.shape.layers, 2, tokens, _width(model))
    pool = model.kernels.allocate(shape, model.kernels.cache_dtype(model.dtype))
    return [LayerCache(keys, values) for keys, values in pool]


def _width(model: Decoder) -> int:
    return model.kernels.cache_width(model.shape.kv_heads, model.shape.head_dim)
