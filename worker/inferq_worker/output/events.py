"""What the events of every kind of request have in common."""

from abc import ABC, abstractmethod
from typing import Any

from inferq.protocol import AdapterName, Done, Error, FinishReason, Metrics, Start, Token, Usage
from inferq_worker.job import Identity, Job, Pick
from inferq_worker.output.choice import Judge
from inferq_worker.refusal import RefusalError, verbatim


class Events(ABC):
    """An index names one of the request's sequences."""

    def __init__(self, job: Job) -> None:
        self._job = job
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

    def fail(self, refusal: RefusalError) -> Error:
        job = self._job
        return refusal.event(job.id, job.request_hash, self.seq + 1, job.record.metadata_json)

    @abstractmethod
    def has_ended(self, index: int) -> bool: ...

    @abstractmethod
    def append(self, index: int, pick: Pick, judge: Judge) -> list[Token]: ...

    @abstractmethod
    def interrupt(self, reason: FinishReason) -> list[Token]: ...

    @abstractmethod
    def done(self, usage: Usage, metrics: Metrics | None) -> Done: ...

    def _done(self, usage: Usage, metrics: Metrics | None, **result: Any) -> Done:
        return Done(
            id=self._job.id,
            seq=self.seq + 1,
            usage=usage,
            metrics=metrics,
            metadata=verbatim(self._job.record.metadata_json),
            request_hash=self._job.request_hash,
            **result,
        )
