"""The events of a request for embeddings or scores: a start, and one result for each text."""

import base64
from typing import Any

from inferq.protocol import Done, FinishReason, Metrics, Token, Usage
from inferq_worker.job import Job, Pick
from inferq_worker.output.choice import Judge
from inferq_worker.output.events import Events
from inferq_worker.record import Reading


class Vectors(Events):
    def __init__(self, job: Job, reading: Reading) -> None:
        super().__init__(job)
        self._reading = reading
        self._results: list[Any] = [None] * len(reading.texts)
        self._reason: FinishReason = "stop"

    def has_ended(self, index: int) -> bool:
        return self._results[index] is not None

    def append(self, index: int, pick: Pick, judge: Judge) -> list[Token]:
        if not self._reading.pooling:
            self._results[index] = float(pick.vector[0])
        elif self._reading.base64:
            self._results[index] = base64.b64encode(pick.vector.astype("<f4").tobytes()).decode()
        else:
            self._results[index] = pick.vector.tolist()
        return []

    def interrupt(self, reason: FinishReason) -> list[Token]:
        self._reason = reason
        return []

    def done(self, usage: Usage, metrics: Metrics | None) -> Done:
        name = "embeddings" if self._reading.pooling else "scores"
        results = {name: self._results} if self._reason == "stop" else {}
        return self._done(
            usage, metrics, finish_reason=self._reason, text="", token_ids=[], **results
        )
