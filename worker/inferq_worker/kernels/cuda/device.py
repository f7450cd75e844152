"""Every call to the CUDA runtime. Work is queued; only a `Wait` blocks."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

Wait = Callable[[], None]


class EventSpan:
    def __init__(self) -> None:
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._start.record()

    def stop(self) -> None:
        self._end.record()

    def seconds(self) -> float | None:
        return self._start.elapsed_time(self._end) / 1000 if self._end.query() else None


class CudaDevice:
    span = EventSpan

    def __init__(self, index: int) -> None:
        self.torch_device = torch.device("cuda", index)
        self.activate()
        self.shared_bytes: int = driver.active.utils.get_device_properties(index)["max_shared_mem"]
        self.name = torch.cuda.get_device_name(index)
        self._side_stream = torch.cuda.Stream()

    def activate(self) -> None:
        """The current device is a property of the thread, and Triton launches on it."""
        torch.cuda.set_device(self.torch_device)

    def launch(
        self, kernel: Any, grid: tuple[int, ...], *arguments: object, **named: object
    ) -> None:
        # Left to fuse multiplies and adds, the compiler might choose differently in each variant.
        kernel[grid](*arguments, **named, enable_fp_fusion=False)

    def library_matmul(self, out: Tensor, x: Tensor, weight: Tensor) -> None:
        torch.mm(x.to(weight.dtype), weight.T, out=out)

    def pinned(self, words: int) -> Tensor:
        return torch.empty(words, dtype=torch.int32, pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def mark(self) -> Wait:
        """A function that waits for all that is queued by now."""
        event = torch.cuda.Event()
        event.record()
        return event.synchronize

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Collecting an older graph in the middle of a capture would spoil it.
        gc.disable()
        try:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                work()
        finally:
            gc.enable()
        return graph.replay

    def side_by_side(self, main: Callable[[], None], side: Callable[[], None]) -> None:
        """Queues `side` on its own stream, which events join to the work before and after."""
        main_stream = torch.cuda.current_stream()
        self._side_stream.wait_stream(main_stream)
        try:
            main()
            with torch.cuda.stream(self._side_stream):
                side()
        finally:
            main_stream.wait_stream(self._side_stream)
