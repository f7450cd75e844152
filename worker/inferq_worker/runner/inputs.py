"""Writes a planned step into a batch."""

from array import array
from collections.abc import Iterable, Mapping

from inferq_worker.job import Adapter
from inferq_worker.kernels.batch import Batch
from inferq_worker.scheduler.sequence import Sequence, Step


def fill_batch(
    batch: Batch, step: Step, drawing: Iterable[Sequence] = (), adapters: Mapping[Adapter, int] = {}
) -> None:
    """`drawing` has the sequences of the last step's draws, in order. `adapters` has slots."""
    draw_of = {sequence: index for index, sequence in enumerate(drawing)}
    block_size = batch.block_size
    token_ids, positions, slots, tables = array("i"), array("i"), array("i"), array("i")
    starts, table_starts, sample_rows = array("i", [0]), array("i"), array("i")
    for sequence, start, size, samples in step:
        span, blocks = range(start, start + size), sequence.blocks
        token_ids += sequence.tokens[start : span.stop]
        if span.stop > len(sequence.tokens):
            token_ids.append(-1 - draw_of[sequence])
        positions.extend(span)
        slots.extend([blocks[at // block_size] * block_size + at % block_size for at in span])
        starts.append(len(positions))
        table_starts.append(len(tables))
        tables += blocks
        if samples:
            sample_rows.append(len(positions) - 1)
    for column, values in (
        (
            batch.counts,
            array("i", [len(positions), len(step), len(sample_rows), len(tables), bool(adapters)]),
        ),
        (batch.token_ids, token_ids),
        (batch.positions, positions),
        (batch.slots, slots),
        (batch.starts, starts),
        (batch.table_starts, table_starts),
        (batch.sample_rows, sample_rows),
        (batch.tables, tables),
    ):
        column.host[: len(values)] = values
    if adapters:
        for chunk, first in zip(step, starts, strict=False):
            adapter = chunk.sequence.origin.adapter
            batch.adapters.host[first : first + chunk.size] = adapters[adapter] if adapter else -1
        batch.sample_adapters.host[: len(sample_rows)] = batch.adapters.host[sample_rows.tolist()]
