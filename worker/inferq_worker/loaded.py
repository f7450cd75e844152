"""A model that is ready to serve, as the service sees it."""

from dataclasses import dataclass

from inferq_worker.intake.profile import Profile
from inferq_worker.output.text import Vocabulary
from inferq_worker.runner.interface import Runner
from inferq_worker.scheduler.scheduler import Scheduler


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    scheduler: Scheduler
    vocabulary: Vocabulary
    profile: Profile
    fingerprint: str
    kernels: str
    exact: bool
