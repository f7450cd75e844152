"""What the benchmarks share."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil

from inferq import Client
from inferq_worker.demo.server import running

INFERQ = (sys.executable, "-m", "inferq")


@contextmanager
def ready_worker(
    url: str, *options: str, program: Sequence[str] = INFERQ
) -> Iterator[psutil.Process]:
    command = [*program, "worker", "--redis", url, "--log-level", "warning", *options]
    with running(command) as process, Client(url) as client:
        while not any(
            f"-{process.pid}-" in name and status.state == "ready"
            for name, status in client.workers().items()
        ):
            if process.poll() is not None:
                sys.exit("the worker did not start")
            time.sleep(0.2)
        yield psutil.Process(process.pid)


def resident_mb(worker: psutil.Process) -> int:
    return sum(each.memory_info().rss for each in [worker, *worker.children()]) // 10**6
