"""Runs steps of whole texts on an embedder or a reranker."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from inferq_worker.job import Pick
from inferq_worker.models.hosted.reader import Reader
from inferq_worker.record import Reading, Text
from inferq_worker.runner.errors import classified_errors
from inferq_worker.runner.interface import Collect
from inferq_worker.sampling.draws import NO_TOKEN
from inferq_worker.sampling.sampler import Sampler
from inferq_worker.scheduler.sequence import Sequence, Step
from inferq_worker.telemetry.spans import Span

_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.amax(0),
    "cls": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


class ReadingRunner:
    overlaps = False

    def __init__(self, reader: Reader, layers: list[Callable[[Tensor], Tensor]]) -> None:
        """`layers` follow the pooling, or a reranker's score."""
        self._reader = reader
        self._kernels = reader.hosted.kernels
        self._layers = layers
        self._texts: list[tuple[Reading, Text]] = []
        self._found: list[Tensor] = []

    def build(self, step: Step) -> None:
        self._texts = [chunk.sequence.origin.text for chunk in step if chunk.sequence.origin.text]

    def forward(self) -> None:
        with classified_errors(self._kernels):
            self._found = self._reader.read([text for _, text in self._texts])

    def span(self) -> Span:
        return self._kernels.span()

    def sample(self, samplers: Mapping[Sequence, Sampler]) -> Collect:
        pairs = zip(self._texts, self._found, strict=True)
        vectors = [self.finish(reading, text, rows) for (reading, text), rows in pairs]
        picks = [Pick(0 if v.isfinite().all() else NO_TOKEN, vector=v.numpy()) for v in vectors]
        return lambda: picks

    def progress(self) -> int:
        return self._reader.hosted.progress()

    @torch.inference_mode()
    def finish(self, reading: Reading, text: Text, rows: Tensor) -> Tensor:
        if reading.pooling:
            rows = _POOLINGS[reading.pooling](rows[min(text.pool_from, len(rows) - 1) :].float())
        vector = rows.to("cpu", torch.float32, copy=True)
        for layer in self._layers:
            vector = layer(vector)
        vector = vector[: reading.dimensions]
        return functional.normalize(vector, dim=0) if reading.normalize else vector
