"""Tells a step that was too large, and a device that is lost, from any other failure."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from inferq_worker.kernels.interface import Kernels
from inferq_worker.runner.interface import DeviceLostError, StepTooLargeError


def is_out_of_memory(error: BaseException) -> bool:
    """Outside torch's allocator, CUDA reports it only in the text."""
    kinds = (MemoryError, torch.OutOfMemoryError, StepTooLargeError)
    return isinstance(error, kinds) or "out of memory" in str(error)


@contextmanager
def classified_errors(kernels: Kernels) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise StepTooLargeError from error
        try:
            kernels.check_device()
        except RuntimeError as lost:
            raise DeviceLostError(f"the device failed: {str(lost).splitlines()[0]}") from lost
        raise
