"""Writes a planned step into a batch."""

from array import array
from collections.abc import Iterable, Mapping

from inferq_worker.job import Adapter
from inferq_worker.kernels.batch import Batch, Extent
from inferq_worker.scheduler.sequence import Sequence, Step


def fill_batch(
    batch: Batch, step: Step, drawing: Iterable[Sequence] = (), adapters: Mapping[Adapter, int] = {}
) -> None:
    """`drawing` has the sequences of the last step's draws, in order. `adapters` has slots."""
    draw_of = {sequence: index for index, sequence in enumerate(drawing)}
    batch.lay_out(
        (chunk.sequence.blocks, range(chunk.start, chunk.start + chunk.size)) for chunk in step
    )
    token_ids, sample_rows = array("i"), array("i")
    for sequence, start, size, samples in step:
        if adapters:
            slot = adapters[sequence.origin.adapter] if sequence.origin.adapter else -1
            batch.adapters.host[len(token_ids) : len(token_ids) + size] = slot
        token_ids += sequence.tokens[start : start + size]
        if start + size > len(sequence.tokens):
            token_ids.append(-1 - draw_of[sequence])
        if samples:
            sample_rows.append(len(token_ids) - 1)
    batch.token_ids.host[: len(token_ids)] = token_ids
    batch.sample_rows.host[: len(sample_rows)] = sample_rows
    batch.counts.host[Extent.SAMPLES] = len(sample_rows)
    if adapters:
        batch.counts.host[Extent.ADAPTED] = 1
        batch.sample_adapters.host[: len(sample_rows)] = batch.adapters.host[sample_rows.tolist()]
