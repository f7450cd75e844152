"""An engine in this process, with no Redis."""

from collections.abc import Iterable

from inferq.errors import error_from_event
from inferq.protocol import Done, Error
from inferq_worker.engine import Engine
from inferq_worker.job import Emission, Identity, Job, Record
from inferq_worker.loaded import LoadedModel


def generate(model: LoadedModel, records: Iterable[Record]) -> list[Done]:
    """Runs the records together, to their ends."""
    results: dict[Job, Done] = {}

    def collect(emissions: list[Emission]) -> None:
        for job, event in emissions:
            if isinstance(event, Error):
                raise error_from_event(event)
            if isinstance(event, Done):
                results[job] = event

    identity = Identity("local", model.profile.model, model.fingerprint)
    engine = Engine(model.scheduler, model.runner, model.vocabulary, identity, collect)
    jobs = [Job(str(index), "", record) for index, record in enumerate(records)]
    for job in jobs:
        engine.pending.submit(job)
    while engine.tick():
        pass
    return [results[job] for job in jobs]
