"""One job inside the engine: a sequence and a sampler for each choice, and its transcript."""

import math
from dataclasses import dataclass

from inferq.protocol import Event, Metrics, Token, Usage
from inferq_worker.job import HistoryToken, Identity, Job, Pick
from inferq_worker.output.transcript import Transcript
from inferq_worker.sampling.sampler import Sampler
from inferq_worker.scheduler.sequence import Origin, Sequence
from inferq_worker.vocabulary import Vocabulary


@dataclass(eq=False, slots=True)
class Branch:
    """One choice of a generation."""

    generation: "Generation"
    index: int
    sequence: Sequence
    sampler: Sampler

    @property
    def ended(self) -> bool:
        return self.generation.transcript.choices[self.index].finish_reason is not None

    def accept(self, pick: Pick, now: float) -> list[Token]:
        generation = self.generation
        if generation.first_token_at is None:
            generation.first_token_at = now
        self.sequence.receive(pick.token)
        return generation.transcript.append(self.index, pick, self.sampler.observe)


class Generation:
    def __init__(self, job: Job, vocabulary: Vocabulary, identity: Identity) -> None:
        record, options = job.record, job.record.options
        origin = Origin(
            job.request_class, record.cache_salt, record.in_session, options.n, job.adapter
        )
        self.job = job
        self.transcript = Transcript(job, vocabulary)
        self.branches = [
            Branch(
                self,
                index,
                Sequence(record.prompt_token_ids, options.max_tokens, origin),
                Sampler(record, index, choice.place, vocabulary, job.matcher),
            )
            for index, choice in enumerate(self.transcript.choices)
        ]
        self.deadline = job.enqueued_at + (record.timeout_s or math.inf)
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self._identity = identity
        if job.history is not None:
            self._replay(job.history)

    def begin(self, now: float) -> list[Event]:
        """The request reaches the model. Unless it did on another worker, that is its `start`."""
        self.started_at = now
        return [] if self.transcript.seq else [self.transcript.start(self._identity)]

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self.job.record.prompt_token_ids),
            completion_tokens=sum(branch.sequence.output_length for branch in self.branches),
            cached_tokens=self.branches[0].sequence.cached_tokens,
        )

    def metrics(self, now: float, cache_mode: str) -> Metrics:
        started, first = self.started_at or now, self.first_token_at
        sequences = [branch.sequence for branch in self.branches]
        return Metrics(
            queue_ms=_ms(started - self.job.enqueued_at),
            ttft_ms=None if first is None else _ms(first - self.job.enqueued_at),
            prefill_ms=_ms((first or now) - started),
            decode_ms=_ms(now - (first or now)),
            prefill_tokens=sum(sequence.prefill_tokens for sequence in sequences),
            cache_mode=cache_mode,
            cache_source=sequences[0].cache_source,
            preemptions=sum(sequence.preemptions for sequence in sequences),
            attempts=self.job.attempts,
        )

    def _replay(self, history: list[HistoryToken]) -> None:
        self.transcript.start(self._identity)
        for index, pick in history:
            self.branches[index].sequence.tokens.append(pick.token)
            self.transcript.append(index, pick, self.branches[index].sampler.observe)


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)
