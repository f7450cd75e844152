"""On real weights, a request's tokens and logprobs do not depend on how it was run."""

import random

import pytest

from inferq_worker.local import generate
from support.engines import load, record

PROMPT = random.Random(0).choices(range(1000, 9000), k=45)
SUBJECT = record(PROMPT, 24, temperature=0.9, top_p=0.95, top_k=200, seed=7, top_logprobs=5)


def others(count, max_tokens):
    rng = random.Random(1)
    prompts = [rng.choices(range(49152), k=rng.randint(1, 30)) for _ in range(count)]
    return [record(p, rng.randint(max_tokens // 2, max_tokens), seed=len(p)) for p in prompts]


@pytest.fixture(scope="module")
def alone(real_files):
    (done,) = generate(load(real_files.folder), [SUBJECT])
    assert len(set(done.token_ids)) > 8
    return done.token_ids, done.logprobs


def test_among_31_others(real_files, alone):
    crowd = others(31, 30)
    done = generate(load(real_files.folder), [*crowd[:13], SUBJECT, *crowd[13:]])[13]
    assert (done.token_ids, done.logprobs) == alone


@pytest.mark.parametrize(
    "options",
    [
        {"max_prefill_tokens": 1, "threads": 2},
        {"max_prefill_tokens": 7, "threads": 1},
        {"max_prefill_tokens": 16, "threads": 3, "block_size": 32},
        {"max_prefill_tokens": 44, "threads": 8},
    ],
    ids=str,
)
def test_at_any_chunk_size_and_thread_count(real_files, alone, options):
    done = generate(load(real_files.folder, **options), [*others(2, 10), SUBJECT])[-1]
    assert (done.token_ids, done.logprobs) == alone


def test_after_preemption(real_files, alone):
    rivals = [record([5] * 10, 50), record([6] * 12, 50)]
    done = generate(load(real_files.folder, kv_cache_tokens=128), [*rivals, SUBJECT])[-1]
    assert done.metrics.preemptions > 0
    assert (done.token_ids, done.logprobs) == alone
