"""A model that follows a script."""

import time
import zlib
from collections import Counter
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np

from inferq.cli.options import flag_of
from inferq.errors import InferqError
from inferq.protocol import Logprob, TopLogprob
from inferq_worker.fake.script import Rule, Script
from inferq_worker.fake.tokenizer import END, ByteTokenizer
from inferq_worker.intake.preparer import Preparer
from inferq_worker.intake.profile import Profile, ReadingProfile
from inferq_worker.job import Pick
from inferq_worker.loaded import LoadedModel
from inferq_worker.record import Reading, Text
from inferq_worker.runner.interface import Collect
from inferq_worker.sampling.draws import NO_TOKEN
from inferq_worker.sampling.matchers import Grammars
from inferq_worker.sampling.sampler import Sampler
from inferq_worker.scheduler.blocks import BlockPool
from inferq_worker.scheduler.fairness import Fairness
from inferq_worker.scheduler.policy import Limits
from inferq_worker.scheduler.scheduler import Scheduler
from inferq_worker.scheduler.sequence import Sequence, Step
from inferq_worker.service.models import Opened
from inferq_worker.settings import WorkerOptions, given_model_options
from inferq_worker.telemetry.spans import HostSpan
from inferq_worker.vocabulary import Vocabulary

_OPTIONS = {"model", "max_model_len", "max_batch_size"}
_WIDTH = 64
_BLOCK = 1024


class FakeRunner:
    overlaps = False
    span = HostSpan

    def __init__(self, script: Script, tokenizer: ByteTokenizer, step_s: float) -> None:
        self._script = script
        self._tokenizer = tokenizer
        self._step_s = step_s
        self._answers: WeakKeyDictionary[Sequence, tuple[Rule, list[int]]] = WeakKeyDictionary()

    def build(self, step: Step) -> None:
        pass

    def forward(self) -> None:
        time.sleep(self._step_s)

    def progress(self) -> int:
        return 0

    def sample(self, samplers: Mapping[Sequence, Sampler]) -> Collect:
        picks = [self._pick(sequence, sampler) for sequence, sampler in samplers.items()]
        return lambda: picks

    def _pick(self, sequence: Sequence, sampler: Sampler) -> Pick:
        if sequence.origin.text:
            return Pick(0, vector=self._vector(*sequence.origin.text))
        if sequence not in self._answers:
            prompt = sequence.tokens[: sequence.prompt_length].tolist()
            rule = self._script.answer_to(self._tokenizer.backend_tokenizer.decode(prompt, False))
            self._answers[sequence] = rule, self._tokenizer.encode(rule.written() + END)
        rule, tokens = self._answers[sequence]
        position = sequence.output_length % len(tokens)
        if rule.error and position == len(tokens) - 1:
            sampler.failure = rule.refusal()
            return Pick(NO_TOKEN)
        token, count = tokens[position], sampler.top_logprobs
        return Pick(
            token, None if count is None else Logprob(token, 0, [TopLogprob(token, 0)][:count])
        )

    def _vector(self, reading: Reading, text: Text) -> np.ndarray:
        """Texts that share words come out alike."""
        tokens, split = text.token_ids, text.second_from
        if not reading.pooling:
            return np.array(
                [_unit(self._counts(tokens[:split])) @ _unit(self._counts(tokens[split:]))]
            )
        vector = self._counts(tokens)[: reading.dimensions]
        return _unit(vector) if reading.normalize else vector

    def _counts(self, tokens: list[int]) -> np.ndarray:
        words = self._tokenizer.backend_tokenizer.decode(tokens).lower().split()
        counts = Counter(zlib.crc32(word.encode()) % _WIDTH for word in words)
        return np.array([counts[place] for place in range(_WIDTH)], np.float32)


def _unit(vector: np.ndarray) -> np.ndarray:
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-9))


def open_fake(options: WorkerOptions, cleanup: object) -> Opened:
    for name in given_model_options(options).keys() - _OPTIONS:
        raise InferqError(f"{flag_of(name)} has no effect with --fake")
    tokenizer, script = ByteTokenizer(), Script(options.fake_script)
    vocabulary, context = Vocabulary(tokenizer.backend_tokenizer), options.max_model_len or 32_768
    size = options.max_batch_size or 1024
    profile = Profile(
        model=options.model,
        vocab_size=vocabulary.size,
        context=context,
        eos_token_ids=tokenizer.encode(END),
        tasks=("generate", "render", "embed", "rerank"),
        reading=ReadingProfile(pooling="mean", width=_WIDTH),
    )
    model = LoadedModel(
        runner=FakeRunner(script, tokenizer, options.fake_step_ms / 1000),
        scheduler=Scheduler(
            Limits(size, size + 2 * context, context),
            BlockPool(size * (context // _BLOCK + 2), _BLOCK),
            fairness=Fairness(options.class_weights()),
        ),
        vocabulary=vocabulary,
        profile=profile,
        fingerprint=f"fake-{script.digest}",
        kernels="none",
        exact=True,
        grammars=Grammars(tokenizer.backend_tokenizer, vocabulary.size),
        runtime="fake",
    )
    small, large = (Preparer(tokenizer, profile, options.rules()).prepare_or_fail for _ in range(2))
    return Opened(model, small, large)
