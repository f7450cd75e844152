"""Driving an engine in this process, with no Redis."""

import math
import time
from collections.abc import Iterable
from typing import NamedTuple

from inferq.errors import error_from_event
from inferq.protocol import Done, Error
from inferq_worker.engine import Engine, Tick
from inferq_worker.job import Emission, Job
from inferq_worker.loaded import LoadedModel
from inferq_worker.record import Record


class Burst(NamedTuple):
    last: Tick
    ticks: int
    completions: int
    tokens: int
    seconds: float


def burst(
    engine: Engine,
    awaited: Job | None = None,
    *,
    ticks: float = math.inf,
    completions: float = math.inf,
    tokens: float = math.inf,
    seconds: float = math.inf,
) -> Burst:
    """Ticks until one reaches a limit, or does anything other than make progress."""
    roster, started = engine.roster, time.monotonic()
    completions_before, tokens_before, count = roster.completions, roster.tokens, 0
    while True:
        result, count = engine.tick(awaited), count + 1
        done = Burst(
            result,
            count,
            roster.completions - completions_before,
            roster.tokens - tokens_before,
            time.monotonic() - started,
        )
        limits = zip(done[1:], (ticks, completions, tokens, seconds), strict=True)
        if result is not Tick.PROGRESSED or any(reached >= limit for reached, limit in limits):
            return done


def generate(model: LoadedModel, records: Iterable[Record | Job]) -> list[Done]:
    """Runs them together, to their ends."""
    results: dict[Job, Done] = {}

    def collect(emissions: list[Emission]) -> None:
        for job, event in emissions:
            if isinstance(event, Error):
                raise error_from_event(event)
            if isinstance(event, Done):
                results[job] = event

    engine = Engine(model, "local", collect)
    jobs = [r if isinstance(r, Job) else Job(str(i), "", r) for i, r in enumerate(records)]
    for job in jobs:
        model.equip(job)
        engine.pending.submit(job)
    burst(engine)
    return [results[job] for job in jobs]
