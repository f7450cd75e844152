"""Runs steps on a model."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from inferq.protocol import Logprob
from inferq_worker.job import Options, Record
from inferq_worker.kernels.batch import Batch, Extent
from inferq_worker.kernels.interface import LayerCache
from inferq_worker.models.decoder import Decoder
from inferq_worker.runner.cache import allocate_cache
from inferq_worker.runner.inputs import fill_batch
from inferq_worker.runner.interface import Collect, DeviceLostError, StepTooLargeError
from inferq_worker.sampling.draws import Draws, read_logprob
from inferq_worker.sampling.sampler import Sampler
from inferq_worker.scheduler.sequence import Chunk, Sequence, Step


def is_out_of_memory(error: BaseException) -> bool:
    """Outside torch's allocator, CUDA reports it only in the text."""
    kinds = (MemoryError, torch.OutOfMemoryError, StepTooLargeError)
    return isinstance(error, kinds) or "out of memory" in str(error)


class _Lane:
    """A batch, with the buffers and the recorded calls of a forward pass over it."""

    def __init__(self, model: Decoder, batch: Batch) -> None:
        self.batch = batch
        self._kernels = model.kernels
        self._forward, self.logits = model.bind(batch)
        self._recorded: Callable[[], None]

    def record(self, caches: list[LayerCache], graphs: bool) -> None:
        self._recorded = self._kernels.record(self.batch, partial(self._forward, caches), graphs)

    def run(self, chunks: Step, drawing: list[Sequence]) -> None:
        fill_batch(self.batch, chunks, drawing)
        self._recorded()


class ModelRunner:
    """With one batch, a step is one forward pass. With two, prefill gets a pass of its own."""

    def __init__(self, model: Decoder, batches: list[Batch]) -> None:
        self._model = model
        self._kernels = model.kernels
        self.overlaps = self._kernels.overlaps
        self._lanes = [_Lane(model, batch) for batch in batches]
        # The sequences of the last step's draws, in order.
        self._drawing: list[Sequence] = []

    def profile(self) -> None:
        """Runs the largest step on a cache of one block, so that all other memory is taken."""
        batch = self._lanes[0].batch
        self._attach(batch.block_size, graphs=False)
        tokens, sequences = batch.capacity[Extent.TOKENS], batch.capacity[Extent.SAMPLES]
        size = min(tokens // sequences, batch.max_context)
        sequence = Sequence([0] * size, 1)
        sequence.blocks = array("i", [0] * -(-size // batch.block_size))
        self.forward([Chunk(sequence, 0, size, True)] * sequences)
        sampler = Sampler(Record(prompt_token_ids=[0], options=Options(max_tokens=1)))
        self.sample([sampler] * sequences)()

    def allocate_cache(self, tokens: int) -> None:
        self._attach(tokens, graphs=True)

    def forward(self, step: Step) -> None:
        awaited, self._drawing = self._drawing, [chunk.sequence for chunk in step if chunk.samples]
        main, side = self._lanes[0], self._lanes[-1]
        decoding = next((i for i, c in enumerate(step) if c.size > 1 or not c.samples), len(step))
        with self._classified_errors():
            if side is main or decoding in (0, len(step)):
                return main.run(step, awaited)
            self._kernels.side_by_side(
                partial(main.run, step[:decoding], awaited),
                partial(side.run, step[decoding:], awaited),
            )
            self._kernels.copy(main.logits.data[decoding : len(self._drawing)], side.logits.used)
        return None

    def sample(self, samplers: list[Sampler]) -> Collect:
        if not samplers:
            return list
        draws = Draws()
        for sampler in samplers:
            sampler.request_draw(draws)
        with self._classified_errors():
            wait = self._kernels.sample(self._lanes[0].logits, draws)

        def collect() -> list[tuple[int, Logprob | None]]:
            with self._classified_errors():
                drawn = wait()
            wanted = (sampler.top_logprobs for sampler in samplers)
            logprobs = [
                None if n is None else read_logprob(drawn[i], n) for i, n in enumerate(wanted)
            ]
            return list(zip(drawn["token"].tolist(), logprobs, strict=True))

        return collect

    def progress(self) -> int:
        return self._kernels.progress()

    def _attach(self, tokens: int, graphs: bool) -> None:
        caches = allocate_cache(self._model, tokens)
        for lane in self._lanes:
            # The prefill lane never has a step that only decodes, so it has no use for graphs.
            lane.record(caches, graphs and lane is self._lanes[0])

    @contextmanager
    def _classified_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise StepTooLargeError from error
            try:
                self._kernels.check_device()
            except RuntimeError as lost:
                raise DeviceLostError(f"the device failed: {str(lost).splitlines()[0]}") from lost
            raise
