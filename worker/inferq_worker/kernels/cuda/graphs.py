"""A forward pass that replays a captured graph when the step only decodes."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from inferq_worker.kernels.batch import Batch, Extent
from inferq_worker.kernels.cuda.device import CudaDevice
from inferq_worker.kernels.cuda.transfers import PinnedRing


def buckets(largest: int) -> list[int]:
    """Powers of two, then multiples of 64: where the matmul's tiles change anyway."""
    sizes = (1, 2, 4, 8, 16, 32, *range(64, largest, 64))
    return [*(size for size in sizes if size < largest), largest]


class GraphedForward:
    def __init__(self, device: CudaDevice, batch: Batch, forward: Callable[[], None]) -> None:
        self._device = device
        self._batch = batch
        self._forward = forward
        self._ring = PinnedRing(device, len(batch.host_words))
        self._sizes = buckets(batch.capacity[Extent.SAMPLES])
        # For steps without adapters, and for those with.
        self._graphs: list[list[Callable[[], None]]] = []

    def compile(self) -> None:
        """Launches every variant of every kernel on an empty step, so none compiles mid-stream."""
        batch = self._batch
        batch.counts.host[:] = 0
        self._upload()
        # Kernels change their tiles at powers of two.
        tokens = batch.capacity[Extent.TOKENS]
        for size in {*self._sizes, tokens, *(1 << bit for bit in range(tokens.bit_length()))}:
            for adapted in range(1 + batch.adaptable):
                self._run_as(size, adapted)

    def capture(self) -> None:
        self._graphs = [
            [self._device.capture(partial(self._run_as, size, adapted)) for size in self._sizes]
            for adapted in range(1 + self._batch.adaptable)
        ]

    def __call__(self) -> None:
        self._device.activate()
        self._upload()
        tokens, samples, adapted = self._batch.counts.host[
            [Extent.TOKENS, Extent.SAMPLES, Extent.ADAPTED]
        ]
        if self._graphs and tokens == samples:
            self._graphs[adapted][bisect_left(self._sizes, tokens)]()
        else:
            self._forward()

    def _run_as(self, size: int, adapted: int) -> None:
        """The host's counts size the grids. The device's decide which rows are real."""
        counts = self._batch.counts.host
        counts[[Extent.TOKENS, Extent.ADAPTED]] = size, adapted
        counts[[Extent.SEQUENCES, Extent.SAMPLES]] = min(size, self._sizes[-1])
        self._forward()

    def _upload(self) -> None:
        self._ring.upload(self._batch.device_words, self._batch.used_words())
