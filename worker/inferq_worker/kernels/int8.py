"""Weights in 8 bits, with a scale for each block of inputs of each output."""

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 32
_ROWS_AT_ONCE = 512


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 [outputs, blocks, BLOCK] and fp16 [outputs, blocks], the same on any processor."""
    numbers, scales = [], []
    for rows in weight.split(_ROWS_AT_ONCE):
        blocks = functional.pad(rows.float(), (0, -rows.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
        scale = (blocks.abs().amax(2) / 127).half()
        divisor = scale.float().clamp(min=1e-30)[..., None]
        numbers.append((blocks / divisor).round_().clamp_(-127, 127).to(torch.int8))
        scales.append(scale)
    return torch.cat(numbers), torch.cat(scales)


def widen(numbers: Tensor, scales: Tensor) -> Tensor:
    """From [outputs, inputs] and [outputs, blocks]."""
    return numbers * scales.float().repeat_interleave(BLOCK, 1)[:, : numbers.shape[1]]
