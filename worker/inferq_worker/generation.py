"""One job inside the engine: its sequence, its sampler and its transcript, kept in step."""

import math

from inferq.protocol import Event, FinishReason, Logprob, Metrics
from inferq_worker.job import Identity, Job
from inferq_worker.output.text import Vocabulary
from inferq_worker.output.transcript import Transcript
from inferq_worker.sampling.sampler import Sampler
from inferq_worker.scheduler.sequence import Chunk, Sequence


class Generation:
    def __init__(self, job: Job, vocabulary: Vocabulary, identity: Identity) -> None:
        record = job.record
        self.job = job
        self.sequence = Sequence(record.prompt_token_ids, record.options.max_tokens)
        self.sampler = Sampler(record)
        self.transcript = Transcript(job, vocabulary)
        self.deadline = job.enqueued_at + (record.timeout_s or math.inf)
        self._identity = identity
        self._started_at: float | None = None
        self._first_token_at: float | None = None
        self._prefill_tokens = 0
        if job.history is not None:
            self._replay(job.history)

    def note_planned(self, chunk: Chunk, now: float) -> Event | None:
        """Returns the `start` event the first time that the request reaches the model."""
        if self._started_at is None:
            self._started_at = now
        if chunk.size > 1 or chunk.start < self.sequence.prompt_length:
            self._prefill_tokens += chunk.size
        return None if self.transcript.seq else self.transcript.start(self._identity)

    def accept(self, token: int, logprob: Logprob | None, now: float) -> Event:
        if self._first_token_at is None:
            self._first_token_at = now
        self.sequence.receive(token)
        self.sampler.observe(token)
        return self.transcript.append(token, logprob)

    def finish(self, reason: FinishReason, now: float) -> list[Event]:
        started, first = self._started_at or now, self._first_token_at
        metrics = Metrics(
            queue_ms=_ms(started - self.job.enqueued_at),
            ttft_ms=None if first is None else _ms(first - self.job.enqueued_at),
            prefill_ms=_ms((first or now) - started),
            decode_ms=_ms(now - (first or now)),
            prefill_tokens=self._prefill_tokens,
            preemptions=self.sequence.preemptions,
            attempts=self.job.attempts,
        )
        return self.transcript.finish(reason, metrics)

    def _replay(self, history: list[tuple[int, Logprob | None]]) -> None:
        self.transcript.start(self._identity)
        for token, logprob in history:
            self.sequence.tokens.append(token)
            self.sampler.observe(token)
            self.transcript.append(token, logprob)


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)
