"""The kernel interface on the C library: each call becomes an op, run at once or recorded."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from inferq_worker.kernels.batch import Batch, Extent, Rows
from inferq_worker.kernels.cpu.arena import Arena
from inferq_worker.kernels.cpu.library import Executor, Kind, Op
from inferq_worker.kernels.interface import (
    Attention,
    Kernels,
    LayerCache,
    Matrix,
    Norm,
    Projection,
)
from inferq_worker.kernels.lora import MAX_RANK
from inferq_worker.sampling.draws import DRAWN, Drawn, Draws

Fields = dict[str, Tensor | float | None]

_DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_SPAN = 16
_PITCH = MAX_RANK + 16


class CpuKernels(Kernels):
    exact = True

    def __init__(self, executor: Executor) -> None:
        self.name = executor.name
        self._executor = executor
        self._arena = Arena()
        self._recording: list[Op] | None = None
        self._low = torch.empty(0, _PITCH)

    @property
    def family(self) -> str:
        return "cpu"

    def progress(self) -> int:
        return self._executor.progress()

    def cache_width(self, kv_heads: int, head_dim: int) -> int:
        return kv_heads * -(-head_dim // _SPAN) * _SPAN

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._arena.allocate(shape, dtype)

    def matrix(self, layer: Projection, partner: Projection | None = None) -> Matrix:
        outputs, inputs = layer.weight.shape
        parts = [layer, partner] if partner else [layer]
        per_panel = 2 * self._executor.lanes // len(parts)
        panels = -(-outputs // per_panel)
        data = self.allocate((panels, inputs, 2 * self._executor.lanes), layer.weight.dtype)
        biases = [
            functional.pad(part.bias.float(), (0, panels * per_panel - outputs)).view(panels, -1)
            for part in parts
            if part.bias is not None
        ]
        bias = torch.cat(biases, 1) if biases else None
        matrix = Matrix(data, bias, outputs, inputs, partner is not None)
        self._issue(
            Kind.PACK,
            out=data,
            x=layer.weight.contiguous(),
            weight=partner.weight.contiguous() if partner else None,
            **_shape(matrix),
        )
        return matrix

    def low_rank(self, down: Tensor, up: Tensor, gated: bool) -> tuple[Tensor, Tensor, int]:
        lanes = self._executor.lanes
        halves = [_in_panels(half, lanes) for half in up.chunk(2)] if gated else []
        panels = torch.cat(halves, 2) if gated else _in_panels(up, 2 * lanes)
        return _in_panels(down, 2 * lanes), panels, len(down)

    def record(
        self, batch: Batch, forward: Callable[[], None], graphs: bool = True
    ) -> Callable[[], None]:
        ops: list[Op] = []
        self._recording = ops
        try:
            forward()
        finally:
            self._recording = None
        return self._executor.prepare(ops)

    def embed(self, table: Matrix, out: Rows) -> None:
        index = out.batch.token_ids.device
        fields = _shape(table) | _into(out) | self._adapted(table, out)
        self._issue(Kind.EMBED, weight=table.data, index=index, **fields)

    def gather(self, x: Rows, out: Rows) -> None:
        index = out.batch.sample_rows.device
        self._issue(Kind.GATHER, x=x.data, k=x.data.shape[1], index=index, **_into(out))

    def linear(
        self, x: Rows, matrix: Matrix, out: Rows, norm: Norm | None = None, add: bool = False
    ) -> None:
        fields = _shape(matrix) | _into(out) | self._adapted(matrix, out)
        fields |= {"x": x.data} | ({"norm": norm.weight, "eps": norm.eps} if norm else {})
        if matrix.lora:
            self._issue(Kind.SHRINK, **fields)
        self._issue(Kind.LINEAR, weight=matrix.data, bias=matrix.bias, add=add, **fields)

    def rope(self, qkv: Rows, attention: Attention, cache: LayerCache) -> None:
        query_norm, key_norm = attention.query_norm, attention.key_norm
        self._issue(
            Kind.ROPE,
            index=qkv.batch.slots.device,
            rope=attention.rope,
            norm=query_norm.weight if query_norm else None,
            key_norm=key_norm.weight if key_norm else None,
            eps=query_norm.eps if query_norm else 0,
            **_heads(qkv.batch, attention, cache),
            **_into(qkv),
        )

    def attend(self, qkv: Rows, attention: Attention, cache: LayerCache, out: Rows) -> None:
        batch = qkv.batch
        self._issue(
            Kind.ATTEND,
            x=qkv.data,
            sequences=batch.counts.device[Extent.SEQUENCES :],
            starts=batch.starts.device,
            table_starts=batch.table_starts.device,
            tables=batch.tables.device,
            block_size=batch.block_size,
            max_context=batch.max_context,
            window=attention.window,
            scale=attention.head_dim**-0.5,
            **_heads(batch, attention, cache),
            **_into(out),
        )

    def sample(self, logits: Rows, draws: Draws) -> Callable[[], Drawn]:
        drawn = np.zeros(len(draws), DRAWN)
        self._issue(
            Kind.SAMPLE,
            rows=torch.tensor([len(draws)], dtype=torch.int32),
            x=logits.data,
            n=logits.data.shape[1],
            weight=torch.frombuffer(draws.rows, dtype=torch.int32),
            index=torch.frombuffer(draws.edits.words, dtype=torch.int32),
            out=torch.from_numpy(drawn.view(np.int32)),
        )
        return lambda: drawn

    def _adapted(self, matrix: Matrix, out: Rows) -> Fields:
        if not matrix.lora:
            return {}
        if len(self._low) < len(out.data):
            self._low = torch.empty(len(out.data), _PITCH)
        (slots, site), batch = matrix.lora, out.batch
        return {
            "lora": slots.table,
            "site": site,
            "sites": slots.table.shape[1],
            "adapted": batch.counts.device[Extent.ADAPTED :],
            "row_slots": out.adapters.device,
            "low": self._low,
        }

    def _issue(self, kind: Kind, **fields: Tensor | float | None) -> None:
        op = Op(kind, **fields)
        if self._recording is None:
            self._executor.prepare([op])()
        else:
            self._recording.append(op)


def _in_panels(matrix: Tensor, width: int) -> Tensor:
    """[outputs, inputs] to [panels, inputs, width]."""
    if missing := -len(matrix) % width:
        matrix = functional.pad(matrix, (0, 0, 0, missing))
    return matrix.view(-1, width, matrix.shape[1]).transpose(1, 2)


def _into(out: Rows) -> Fields:
    return {"out": out.data, "rows": out.count_on_device}


def _shape(matrix: Matrix) -> Fields:
    dtype = _DTYPES[matrix.data.dtype]
    return {"dtype": dtype, "n": matrix.outputs, "k": matrix.inputs, "gated": matrix.gated}


def _heads(batch: Batch, attention: Attention, cache: LayerCache) -> dict[str, Tensor | int]:
    return {
        "positions": batch.positions.device,
        "keys": cache.keys,
        "values": cache.values,
        "dtype": _DTYPES[cache.keys.dtype],
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
    }
