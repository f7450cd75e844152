"""A matmul whose order of summation follows from the matrix alone.

The weights are the tensor cores' left operand and the batch their right, so a batch of any size
uses the same instruction. The inputs are cut into `splits` equal parts, each summed from zero and
added in order. A small batch runs the parts in programs of their own, to fill the device.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from inferq_worker.kernels.cuda.sizes import next_power_of_2
from inferq_worker.kernels.int8 import BLOCK
from inferq_worker.kernels.interface import Matrix

DEPTH = 2 * BLOCK
_BLOCK = tl.constexpr(BLOCK)
MAX_ROWS_APART = 128


class Tiling(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


def split_count(matrix: Matrix) -> int:
    """Enough parts for about 256 programs at one row, none shallower than 8 tiles."""
    splits = 1
    while (
        not matrix.gated
        and splits * matrix.outputs < 256 * 64
        and matrix.inputs % (2 * splits * DEPTH) == 0
        and matrix.inputs // (2 * splits) >= 8 * DEPTH
    ):
        splits *= 2
    return splits


def tiling(matrix: Matrix, rows: int, shared_bytes: int) -> Tiling:
    itemsize = matrix.dtype.itemsize
    # fp32 has no tensor cores to feed.
    widest = 128 if itemsize == 2 else 32
    tile_rows = min(max(16, next_power_of_2(rows)), widest)
    tile_outputs, warps = (128, 8) if rows > 256 and itemsize == 2 else (64, 4)
    stage_bytes = (tile_rows + tile_outputs * (1 + matrix.gated)) * DEPTH * itemsize
    # Small tiles leave room for a second program on the same multiprocessor.
    budget = shared_bytes if warps == 8 else shared_bytes // 2
    return Tiling(
        tile_rows, tile_outputs, warps, max(2, min(6 if warps == 4 else 4, budget // stage_bytes))
    )


@triton.jit
def _write(
    out: tl.tensor,
    bias: tl.tensor,
    update: tl.tensor,
    total: tl.tensor,
    partner: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    count: tl.tensor,
    outputs: tl.constexpr,
    gated: tl.constexpr,
    add: tl.constexpr,
) -> None:
    """`update` [rows, outputs] is the adapters' share, and has the partners too if gated."""
    if update is not None:
        shares = update + rows.to(tl.int64) * outputs * (1 + gated) + columns
        total += tl.load(shares, mask=(rows < count) & (columns < outputs), other=0)
        if gated:
            partner += tl.load(shares + outputs, mask=(rows < count) & (columns < outputs), other=0)
    if bias is not None:
        total += tl.load(bias + columns, mask=columns < outputs, other=0)
        if gated:
            partner += tl.load(bias + outputs + columns, mask=columns < outputs, other=0)
    if gated:
        total = total / (1 + tl.exp(tl.minimum(-total, 80.0))) * partner
    places, inside = (
        out + rows.to(tl.int64) * outputs + columns,
        (rows < count) & (columns < outputs),
    )
    if add:
        total += tl.load(places, mask=inside, other=0).to(tl.float32)
        # In a small tile, several warps may hold the same element.
        tl.debug_barrier()
    tl.store(places, total, mask=inside)


@triton.jit
def _load_slice(
    pointers: tl.tensor, depths: tl.tensor, inputs: tl.constexpr, depth: tl.constexpr
) -> tl.tensor:
    if inputs % depth == 0:
        values = tl.load(pointers + depths)
    else:
        values = tl.load(pointers + depths, mask=depths < inputs, other=0)
    return values


@triton.jit
def _widen(
    numbers: tl.tensor,
    scales: tl.tensor,
    weight_rows: tl.tensor,
    start: tl.tensor,
    inputs: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tensor:
    """A slice of int8 weights, which is two blocks deep."""
    blocks: tl.constexpr = (inputs + _BLOCK - 1) // _BLOCK
    first, own = start // _BLOCK, scales + weight_rows * blocks
    near, far = tl.load(own + first), tl.load(own + tl.minimum(first + 1, blocks - 1))
    scale = tl.where(tl.arange(0, depth)[None, :] < _BLOCK, near, far)
    return numbers.to(tl.float32) * scale.to(tl.float32)


@triton.jit(do_not_specialize_on_alignment=["count"])
def multiply(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    update: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    gated: tl.constexpr,
    add: tl.constexpr,
    splits: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    depth: tl.constexpr,
    dtype: tl.constexpr,
) -> None:
    """With `parts` [rows, splits, outputs], each program leaves one part there for `finish`."""
    row_count, first_row = tl.load(count), tl.program_id(0) * tile_rows
    if first_row < row_count:
        rows = (first_row + tl.arange(0, tile_rows))[None, :]
        columns = (tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs))[:, None]
        x_rows = x + tl.minimum(rows, row_count - 1).to(tl.int64) * inputs
        weight_rows = tl.minimum(columns, outputs - 1).to(tl.int64)
        weights, partners = weight + weight_rows * inputs, weight + (weight_rows + outputs) * inputs
        span: tl.constexpr = inputs // splits
        total = tl.zeros((tile_outputs, tile_rows), tl.float32)
        partner = tl.zeros((tile_outputs, tile_rows), tl.float32)
        for turn in range(splits if parts is None else 1):
            part = tl.zeros((tile_outputs, tile_rows), tl.float32)
            for at in range(0, span, depth):
                start = tl.multiple_of((tl.program_id(2) + turn) * span + at, depth)
                depths = start + tl.arange(0, depth)
                left = _load_slice(weights, depths[None, :], inputs, depth)
                if scales is not None:
                    left = _widen(left, scales, weight_rows, start, inputs, depth).to(dtype)
                right = _load_slice(x_rows, depths[:, None], inputs, depth).to(left.dtype)
                part = tl.dot(left, right, part, input_precision="ieee")
                if gated:
                    left = _load_slice(partners, depths[None, :], inputs, depth)
                    if scales is not None:
                        own = weight_rows + outputs
                        left = _widen(left, scales, own, start, inputs, depth).to(dtype)
                    partner = tl.dot(left, right, partner, input_precision="ieee")
            total = part if splits == 1 else total + part
        if parts is None:
            _write(out, bias, update, total, partner, rows, columns, row_count, outputs, gated, add)
        else:
            places = parts + (rows * splits + tl.program_id(2)) * outputs + columns
            tl.store(places, total, mask=(rows < row_count) & (columns < outputs))


@triton.jit(do_not_specialize_on_alignment=["count"])
def finish(
    out: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    update: tl.tensor,
    count: tl.tensor,
    outputs: tl.constexpr,
    gated: tl.constexpr,
    add: tl.constexpr,
    splits: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """From `parts` [rows, splits, outputs]. When gated, its two parts are gate and partner."""
    row, row_count = tl.program_id(0), tl.load(count)
    if row < row_count:
        columns = tl.program_id(1) * block + tl.arange(0, block)
        places, inside = parts + row.to(tl.int64) * splits * outputs + columns, columns < outputs
        total = tl.load(places, mask=inside, other=0).to(tl.float32)
        part = total
        for split in tl.static_range(1, splits):
            part = tl.load(places + split * outputs, mask=inside, other=0).to(tl.float32)
            if not gated:
                total += part
        _write(out, bias, update, total, part, row, columns, row_count, outputs, gated, add)
