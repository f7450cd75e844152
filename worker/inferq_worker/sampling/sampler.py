"""One sequence's sampling state: a function of its record and its tokens."""

from inferq_worker.job import GREEDY_BELOW, Record
from inferq_worker.sampling.draws import FIXED_PART, MOVING_PART, NO_LOGPROBS, Draws
from inferq_worker.sampling.noise import noise_key
from inferq_worker.sampling.repetition import SeenTokens


class Sampler:
    def __init__(self, record: Record, index: int = 0) -> None:
        self._options = options = record.options
        self.top_logprobs = options.top_logprobs
        self._position = 0
        penalised = options.repetition_penalty != 1
        self._seen = SeenTokens(record.prompt_token_ids) if penalised else None
        self._fixed = FIXED_PART.pack(
            options.temperature if options.temperature >= GREEDY_BELOW else 0,
            options.top_p,
            options.min_p,
            options.repetition_penalty,
            options.top_k,
            NO_LOGPROBS if options.top_logprobs is None else options.top_logprobs,
            noise_key(options.seed, index),
        )

    def observe(self, token: int) -> None:
        self._position += 1
        if self._seen:
            self._seen.add(token)

    def request_draw(self, draws: Draws) -> None:
        start, seen_count, banned_count = len(draws.lists), 0, 0
        if self._seen:
            draws.lists.extend(self._seen.tokens)
            seen_count = len(self._seen.tokens)
        if self._position < self._options.min_tokens:
            draws.lists.extend(self._options.stop_token_ids)
            banned_count = len(self._options.stop_token_ids)
        draws.rows += self._fixed
        draws.rows += MOVING_PART.pack(self._position, start, seen_count, banned_count)
