"""The tick: absorb arrivals, plan a step, run it, and turn its tokens into events."""

import math
import time
from collections.abc import Callable

import structlog

from inferq.protocol import Event, FinishReason
from inferq_worker.generation import Generation
from inferq_worker.job import Emission, Identity, Job, RefusalError
from inferq_worker.output.text import Vocabulary
from inferq_worker.runner.interface import Collect, DeviceLostError, Runner, StepTooLargeError
from inferq_worker.sampling.draws import NO_TOKEN
from inferq_worker.scheduler.pending import PendingQueue
from inferq_worker.scheduler.scheduler import Scheduler
from inferq_worker.scheduler.sequence import Sequence, Step

log = structlog.get_logger()


class Engine:
    """Other threads reach it through `pending` only. Events leave through `emit`."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        vocabulary: Vocabulary,
        identity: Identity,
        emit: Callable[[list[Emission]], None],
    ) -> None:
        self.pending = PendingQueue()
        self.scheduler = scheduler
        self.idle = False
        self._runner = runner
        self._vocabulary = vocabulary
        self._identity = identity
        self._emit = emit
        self._by_job: dict[Job, Generation] = {}
        self._by_sequence: dict[Sequence, Generation] = {}
        self._timed: set[Generation] = set()
        self._in_flight: tuple[list[Generation], Collect] | None = None
        self._events: list[Emission] = []
        self._ticks = 0

    def run(self) -> None:
        while not self.pending.closed:
            if not self.tick():
                self.idle = True
                self.pending.wait()
                self.idle = False

    def tick(self) -> bool:
        """Returns whether there is more to do."""
        self._absorb()
        if step := self.scheduler.plan():
            self._run(step)
        elif self._in_flight:
            self._settle()
        elif self._by_job:
            self._fail_stuck()
        self._flush()
        self._ticks += 1
        return bool(self._by_job or self._in_flight or step)

    def progress(self) -> int:
        return self._ticks + self._runner.progress()

    def _absorb(self) -> None:
        arrivals = self.pending.take()
        for job in arrivals.jobs:
            generation = Generation(job, self._vocabulary, self._identity)
            self._by_job[job] = self._by_sequence[generation.sequence] = generation
            self.scheduler.add(generation.sequence)
            if generation.deadline < math.inf:
                self._timed.add(generation)
            if job.cancelled:
                self._finish(generation, "cancelled")
        for job in arrivals.withdrawn:
            if job in self._by_job:
                self._close(self._by_job[job], [])
        for job in arrivals.cancelled:
            if job in self._by_job:
                self._finish(self._by_job[job], "cancelled")
        now = time.monotonic()
        for generation in [timed for timed in self._timed if timed.deadline <= now]:
            self._finish(generation, "timeout")

    def _run(self, step: Step) -> None:
        now = time.monotonic()
        drawing = []
        for chunk in step:
            generation = self._by_sequence[chunk.sequence]
            if start := generation.note_planned(chunk, now):
                self._events.append((generation.job, start))
            if chunk.samples:
                drawing.append(generation)
        self._flush()
        try:
            self._runner.forward(step)
        except Exception as error:
            return self._recover(step, error)
        # The step before is emitted while this one runs, and its tokens shape these draws.
        self._settle()
        try:
            self._in_flight = drawing, self._runner.sample([g.sampler for g in drawing])
        except Exception as error:
            return self._recover(step, error)
        if not self._runner.overlaps:
            self._settle()
        return None

    def _settle(self) -> None:
        if not self._in_flight:
            return
        (drawing, collect), self._in_flight = self._in_flight, None
        drawn = collect()
        now = time.monotonic()
        for generation, (token, logprob) in zip(drawing, drawn, strict=True):
            if generation.job not in self._by_job:
                continue
            if token == NO_TOKEN:
                cause = "no token can be drawn: all are banned, or the logits are not finite"
                self._fail(generation, cause, "internal")
                continue
            self._events.append((generation.job, generation.accept(token, logprob, now)))
            if reason := generation.transcript.finish_reason:
                self._finish(generation, reason)
        self._flush()

    def _recover(self, step: Step, error: Exception) -> None:
        """Only a sequence that fails in a step of its own is at fault."""
        if isinstance(error, DeviceLostError):
            raise error
        self.scheduler.undo(step)
        self._settle()
        if isinstance(error, StepTooLargeError) and (tokens := self.scheduler.shrink(step)):
            log.warning("out of memory; trying smaller steps", max_batch_tokens=tokens)
            return
        log.error("step failed", sequences=len(step), exc_info=error)
        if len(step) > 1:
            self.scheduler.isolate(step)
        elif generation := self._by_sequence.get(step[0].sequence):
            self._fail(generation, f"the model failed with {type(error).__name__}", "internal")

    def _fail_stuck(self) -> None:
        stuck = next(iter(self.scheduler.running or self.scheduler.waiting))
        state = f"{stuck.computed} of {stuck.known} tokens computed; {self.scheduler.describe()}"
        self._fail(self._by_sequence[stuck], f"the request cannot run: {state}", "no_progress")

    def _finish(self, generation: Generation, reason: FinishReason) -> None:
        self._close(generation, generation.finish(reason, time.monotonic()))

    def _fail(self, generation: Generation, cause: str, code: str) -> None:
        self._close(generation, [generation.transcript.fail(RefusalError(None, cause, code))])

    def _close(self, generation: Generation, events: list[Event]) -> None:
        self.scheduler.remove(generation.sequence)
        del self._by_job[generation.job], self._by_sequence[generation.sequence]
        self._timed.discard(generation)
        self._events.extend((generation.job, event) for event in events)

    def _flush(self) -> None:
        if self._events:
            events, self._events = self._events, []
            self._emit(events)
