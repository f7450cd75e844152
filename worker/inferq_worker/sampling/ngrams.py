"""A model's `no_repeat_ngram_size`: no run of that many tokens comes twice."""

from collections.abc import Sequence

from inferq_worker.job import Pick
from inferq_worker.sampling.draws import Edits
from inferq_worker.sampling.processor import Processor


class NoRepeat(Processor):
    def __init__(self, prompt: Sequence[int], size: int) -> None:
        self._size = size
        self._tail: tuple[int, ...] = ()
        self._endings: dict[tuple[int, ...], set[int]] = {}
        for token in prompt:
            self.observe(Pick(token))

    def observe(self, pick: Pick) -> None:
        run = (*self._tail, pick.token)
        if len(run) == self._size:
            self._endings.setdefault(self._tail, set()).add(pick.token)
        self._tail = run[1:] if len(run) == self._size else run

    def edit(self, edits: Edits) -> None:
        edits.ban(self._endings.get(self._tail, ()))
