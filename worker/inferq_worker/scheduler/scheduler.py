"""Admission, preemption and the plan of each step."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from inferq_worker.scheduler.blocks import BlockPool
from inferq_worker.scheduler.policy import OVERFLOW, Limits, Policy, balanced
from inferq_worker.scheduler.sequence import Chunk, Sequence, Step

# Memory that another process took may have come back by then.
_STEPS_TO_RECOVER = 1000


class Scheduler:
    """A running sequence has blocks for all its known tokens. A waiting one has none."""

    def __init__(self, limits: Limits, pool: BlockPool, policy: Policy = balanced) -> None:
        self.limits = limits
        self.pool = pool
        self._policy = policy
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        # Whether a sequence is kept waiting by a lack of blocks.
        self.short_of_blocks = False
        self._suspects: deque[Sequence] = deque()
        self._step_limits = limits
        self._steps_since_shrinking = 0

    def add(self, sequence: Sequence) -> None:
        """One that has output already was interrupted elsewhere, and goes first."""
        (self.waiting.appendleft if sequence.output_length else self.waiting.append)(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            del self.running[sequence]
            self.pool.release(sequence)
        else:
            self.waiting.remove(sequence)
            self.short_of_blocks &= bool(self.waiting)

    def plan(self) -> Step:
        """The next step, counted as computed from here on."""
        self._make_room()
        self._admit()
        decoding: list[Sequence] = []
        prefilling: list[Sequence] = []
        for sequence in self._next_suspect() or self._in_turn():
            if gap := sequence.gap:
                (decoding if gap == 1 else prefilling).append(sequence)
        step = []
        for sequence, size in self._policy(decoding, prefilling, self._current_limits()):
            samples = size == sequence.gap
            step.append(Chunk(sequence, sequence.computed, size, samples))
            sequence.computed += size
            sequence.awaited += samples
        return step

    def undo(self, step: Step) -> None:
        """Takes back the step that was planned last."""
        for chunk in step:
            chunk.sequence.computed = min(chunk.sequence.computed, chunk.start)
            chunk.sequence.awaited -= chunk.samples

    def isolate(self, step: Step) -> None:
        """Gives each sequence of a failed step a step of its own."""
        self._suspects.extend(chunk.sequence for chunk in step)

    def shrink(self, step: Step) -> int:
        """Halves the budget after a step that did not fit, and returns it. 0: it cannot shrink."""
        if tokens := sum(chunk.size for chunk in step) // 2:
            self._step_limits = replace(self.limits, max_batch_tokens=tokens)
            self._steps_since_shrinking = 0
        return tokens

    def describe(self) -> str:
        return (
            f"{len(self.running)} running, {len(self.waiting)} waiting, {self.pool.free} of "
            f"{self.pool.total} blocks of {self.pool.block_size} free, {self.limits}"
        )

    def _current_limits(self) -> Limits:
        self._steps_since_shrinking += 1
        if self._steps_since_shrinking > _STEPS_TO_RECOVER:
            self._step_limits = self.limits
        return self._step_limits

    def _in_turn(self) -> Iterable[Sequence]:
        running, places = self.running, self.limits.max_batch_size
        if len(running) <= places:
            return running
        turn = [sequence for sequence in running if sequence.gap][:places]
        for sequence in turn:
            running[sequence] = running.pop(sequence)
        return turn

    def _next_suspect(self) -> list[Sequence]:
        while self._suspects:
            sequence = self._suspects.popleft()
            if sequence in self.running and sequence.gap:
                return [sequence]
        return []

    def _make_room(self) -> None:
        for sequence in [s for s in self.running if self.pool.missing(s) and s.gap]:
            while sequence in self.running and self.pool.missing(sequence) > self.pool.free:
                # The least work is lost, and the sequence furthest along always goes on.
                self._park(min(reversed(self.running), key=lambda other: other.output_length))
            if sequence in self.running:
                self.pool.grow(sequence)

    def _park(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.preemptions += 1
        self.waiting.appendleft(sequence)

    def _admit(self) -> None:
        self.short_of_blocks = False
        while self.waiting:
            sequence = self.waiting[0]
            interrupted = sequence.output_length and not sequence.preemptions
            if len(self.running) >= self.limits.max_batch_size * (OVERFLOW if interrupted else 1):
                return
            # A spare block for each running sequence, or the newcomer would be parked at once.
            if self.pool.missing(sequence) + len(self.running) > self.pool.free:
                self.short_of_blocks = True
                return
            self.running[self.waiting.popleft()] = None
            self.pool.grow(sequence)
