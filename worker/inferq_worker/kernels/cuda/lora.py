"""Low-rank updates. A tile of rows visits each slot that it has a row of, with the other rows as
zeros, so a row's result does not depend on its neighbours' adapters.

`weights` is the table itself, as the adapters' type: the table counts from its own address.
"""

import triton
import triton.language as tl

from inferq_worker.kernels.lora import MAX_RANK

ROWS = RANKS = 16
OUTPUTS = 128
_ROWS, _RANKS, _OUTPUTS, _MAX_RANK = map(tl.constexpr, (ROWS, RANKS, OUTPUTS, MAX_RANK))
_DEPTH = tl.constexpr(128)


@triton.jit(do_not_specialize=["site"], do_not_specialize_on_alignment=["count", "row_slots"])
def shrink(
    low: tl.tensor,
    x: tl.tensor,
    drawn: tl.tensor,
    table: tl.tensor,
    weights: tl.tensor,
    row_slots: tl.tensor,
    count: tl.tensor,
    site: tl.tensor,
    sites: tl.constexpr,
    slots: tl.constexpr,
    inputs: tl.constexpr,
    drawn_words: tl.constexpr,
) -> None:
    """With `drawn`, `x` holds token ids, as for `pick_rows`."""
    rows = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None]).to(tl.int64)
    ranks = tl.program_id(1) * _RANKS + tl.arange(0, _RANKS)[None, :]
    row_slot = tl.load(row_slots + rows, mask=rows < tl.load(count), other=-1)
    for slot in range(slots):
        entry, own = table + (slot * sites + site) * 3, row_slot == slot
        if (tl.max(own.to(tl.int32)) > 0) & (tl.program_id(1) * _RANKS < tl.load(entry + 2)):
            down = weights + tl.multiple_of(tl.load(entry), 16) + ranks.to(tl.int64) * inputs
            total = tl.zeros((_ROWS, _RANKS), tl.float32)
            if drawn is None:
                for at in range(0, inputs, _DEPTH):
                    depths = at + tl.arange(0, _DEPTH)
                    inside = own & (depths[None, :] < inputs)
                    left = tl.load(x + rows * inputs + depths[None, :], mask=inside, other=0)
                    right = tl.load(down + depths[:, None], mask=depths[:, None] < inputs, other=0)
                    total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
            else:
                token = tl.load(x + rows, mask=own, other=0)
                late = tl.load(drawn + (-1 - token) * drawn_words, mask=token < 0, other=0)
                total += tl.load(down + tl.where(token < 0, tl.maximum(late, 0), token))
            tl.store(low + rows * _MAX_RANK + ranks, total, mask=own)


@triton.jit(do_not_specialize=["site"], do_not_specialize_on_alignment=["count", "row_slots"])
def expand(
    out: tl.tensor,
    low: tl.tensor,
    table: tl.tensor,
    weights: tl.tensor,
    row_slots: tl.tensor,
    count: tl.tensor,
    site: tl.tensor,
    sites: tl.constexpr,
    slots: tl.constexpr,
    outputs: tl.constexpr,
    add: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None]).to(tl.int64)
    columns = tl.program_id(1) * _OUTPUTS + tl.arange(0, _OUTPUTS)[None, :]
    real = rows < tl.load(count)
    row_slot = tl.load(row_slots + rows, mask=real, other=-1)
    total = tl.zeros((_ROWS, _OUTPUTS), tl.float32)
    for slot in range(slots):
        entry, own = table + (slot * sites + site) * 3, row_slot == slot
        if tl.max(own.to(tl.int32)) > 0:
            rank = tl.multiple_of(tl.load(entry + 2), 16)
            up = weights + tl.multiple_of(tl.load(entry + 1), 16) + columns * rank
            for at in range(0, rank, _RANKS):
                ranks = at + tl.arange(0, _RANKS)
                left = tl.load(low + rows * _MAX_RANK + ranks[None, :], mask=own, other=0)
                right = tl.load(up + ranks[:, None], mask=columns < outputs, other=0)
                total = tl.dot(left, right, total, input_precision="ieee")
    places, inside = out + rows * outputs + columns, real & (columns < outputs)
    if add:
        total += tl.load(places, mask=inside, other=0)
        tl.debug_barrier()
    tl.store(places, total, mask=inside)
