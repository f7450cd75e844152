"""Runs steps on a model."""

from inferq.protocol import Logprob
from inferq_worker.kernels.batch import Batch
from inferq_worker.models.decoder import Decoder
from inferq_worker.runner.cache import allocate_cache
from inferq_worker.runner.inputs import fill_batch
from inferq_worker.runner.interface import Collect
from inferq_worker.sampling.draws import Draws, read_logprob
from inferq_worker.sampling.sampler import Sampler
from inferq_worker.scheduler.sequence import Step


class ModelRunner:
    def __init__(self, model: Decoder, batch: Batch, cache_tokens: int) -> None:
        self._kernels = model.kernels
        self._batch = batch
        self.overlaps = self._kernels.overlaps
        forward, self._logits = model.bind(batch)
        caches = allocate_cache(model, cache_tokens)
        self._forward = self._kernels.record(batch, lambda: forward(caches))

    def forward(self, step: Step) -> None:
        fill_batch(self._batch, step)
        self._forward()

    def sample(self, samplers: list[Sampler]) -> Collect:
        if not samplers:
            return list
        draws = Draws()
        for sampler in samplers:
            sampler.request_draw(draws)
        wait = self._kernels.sample(self._logits, draws)

        def collect() -> list[tuple[int, Logprob | None]]:
            drawn = wait()
            logprobs = [
                None
                if sampler.top_logprobs is None
                else read_logprob(drawn[i], sampler.top_logprobs)
                for i, sampler in enumerate(samplers)
            ]
            return list(zip(drawn["token"].tolist(), logprobs, strict=True))

        return collect

    def progress(self) -> int:
        return self._kernels.progress()
