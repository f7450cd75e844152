"""A request's events. Their content and order depend on the record and the tokens alone."""

from collections import deque

from inferq.protocol import (
    AdapterName,
    Done,
    Error,
    Event,
    FinishReason,
    Metrics,
    Start,
    Token,
    Usage,
)
from inferq_worker.job import Identity, Job, Pick, RefusalError, verbatim
from inferq_worker.output.choice import ChoiceText, Judge
from inferq_worker.output.parts import Piece
from inferq_worker.vocabulary import Vocabulary


class Transcript:
    """Tokens go out by position and then by index, so a choice that is ahead waits its turn."""

    def __init__(self, job: Job, vocabulary: Vocabulary) -> None:
        self._job = job
        count = job.record.options.n
        self.choices = [ChoiceText(job, index, vocabulary) for index in range(count)]
        self._several = count > 1
        self._unsent: list[deque[list[Token]]] = [deque() for _ in range(count)]
        self._turns = deque(range(count))
        self._interruption: FinishReason | None = None
        self.seq = 0

    def start(self, identity: Identity) -> Start:
        self.seq += 1
        adapter = self._job.record.adapter
        return Start(
            id=self._job.id,
            seq=self.seq,
            worker=identity.worker,
            model=identity.model,
            fingerprint=identity.fingerprint,
            seed=self._job.record.options.seed,
            adapter=AdapterName(adapter.name, adapter.version or "") if adapter else None,
            request_hash=self._job.request_hash,
        )

    def append(self, index: int, pick: Pick, judge: Judge) -> list[Token]:
        """A token whose text is of several parts has several events. The last names the token."""
        events = self._events(index, self.choices[index].append(pick, judge))
        last = events[-1]
        last.token_ids, last.low_entropy = [pick.token], pick.low_entropy
        last.logprobs = [pick.logprob] if pick.logprob else None
        self._unsent[index].append(events)
        return self._take_turns()

    def interrupt(self, reason: FinishReason) -> list[Token]:
        """Ends every choice, and lets out all that was waiting or held back."""
        if not all(choice.finish_reason for choice in self.choices):
            self._interruption = reason
        for index, choice in enumerate(self.choices):
            if held := choice.interrupt(reason):
                self._unsent[index].append(self._events(index, held))
        return self._take_turns()

    def done(self, usage: Usage, metrics: Metrics | None) -> Event:
        results = [choice.result() for choice in self.choices]
        return Done(
            id=self._job.id,
            seq=self.seq + 1,
            finish_reason=self._interruption or results[0].finish_reason,
            text=results[0].text,
            token_ids=results[0].token_ids,
            logprobs=results[0].logprobs,
            thinking=results[0].thinking,
            tool_calls=results[0].tool_calls,
            choices=results if self._several else None,
            usage=usage,
            metrics=metrics,
            metadata=verbatim(self._job.record.metadata_json),
            request_hash=self._job.request_hash,
        )

    def fail(self, refusal: RefusalError) -> Error:
        job = self._job
        return refusal.event(job.id, job.request_hash, self.seq + 1, job.record.metadata_json)

    def _take_turns(self) -> list[Token]:
        events = []
        while self._turns:
            index = self._turns[0]
            if self._unsent[index]:
                for event in self._unsent[index].popleft():
                    event.seq = self.seq = self.seq + 1
                    events.append(event)
                self._turns.rotate(-1)
            elif self.choices[index].finish_reason:
                self._turns.popleft()
            else:
                break
        return events

    def _events(self, index: int, pieces: list[Piece]) -> list[Token]:
        shown = index if self._several else None
        return [
            Token(id=self._job.id, seq=0, text=text, token_ids=[], part=part, index=shown)
            for part, text in pieces
        ]
