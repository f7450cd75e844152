"""Picks the back end for this machine."""

import structlog
import torch

from inferq.errors import InferqError
from inferq_worker.kernels.cpu import library
from inferq_worker.kernels.cpu.backend import CpuKernels
from inferq_worker.kernels.interface import Kernels
from inferq_worker.kernels.reference import ReferenceKernels

log = structlog.get_logger()


def cpu_kernels(wanted: str, threads: int) -> Kernels:
    usable = library.usable_instruction_sets()
    if wanted == "auto" and not usable:
        log.warning(
            "SLOW PATH: using the reference kernels, which are several times slower and not exact",
            cause="this processor has none of AVX2, AVX-512 and NEON"
            if library.is_built()
            else "the C kernels were not built; install a C compiler, then reinstall inferq",
        )
    choices = [*usable, ReferenceKernels.name]
    name = choices[0] if wanted == "auto" else wanted
    if name not in choices:
        raise InferqError(f"--kernels {name} cannot run here; choose from {', '.join(choices)}")
    if name == ReferenceKernels.name:
        torch.set_num_threads(threads)
        return ReferenceKernels()
    # torch's idle threads would spin on the cores that ours need.
    torch.set_num_threads(1)
    return CpuKernels(library.ThreadPool(name, threads))
