"""A request's events. Their content depends on the record and the tokens alone."""

from inferq.protocol import Done, Error, Event, FinishReason, Logprob, Metrics, Start, Token, Usage
from inferq_worker.job import Identity, Job, RefusalError, verbatim
from inferq_worker.output.stops import StopStrings
from inferq_worker.output.text import TextStream, Vocabulary


class Transcript:
    def __init__(self, job: Job, vocabulary: Vocabulary) -> None:
        self._job = job
        self._options = job.record.options
        self._text = TextStream(vocabulary, job.record.prompt_token_ids)
        self._stops = StopStrings(self._options.stop)
        self._pieces: list[str] = []
        self._logprobs: list[Logprob] = []
        self.tokens: list[int] = []
        self.seq = 0
        self.finish_reason: FinishReason | None = None

    def start(self, identity: Identity) -> Start:
        self.seq += 1
        return Start(
            id=self._job.id,
            seq=self.seq,
            worker=identity.worker,
            model=identity.model,
            fingerprint=identity.fingerprint,
            seed=self._options.seed,
            request_hash=self._job.request_hash,
        )

    def append(self, token: int, logprob: Logprob | None) -> Token:
        self.tokens.append(token)
        if logprob:
            self._logprobs.append(logprob)
        text = ""
        if token in self._options.stop_token_ids:
            self.finish_reason = "stop"
        else:
            text = self._screen(self._text.push(token))
        if not self.finish_reason and len(self.tokens) == self._options.max_tokens:
            self.finish_reason = "length"
        if self.finish_reason:
            text += self._held_text()
        return self._token_event(text, [token], [logprob] if logprob else None)

    def finish(self, reason: FinishReason, metrics: Metrics) -> list[Event]:
        """The last event, after one for any text that an interruption found held back."""
        held = self._held_text()
        events: list[Event] = [self._token_event(held, [], None)] if held else []
        record = self._job.record
        done = Done(
            id=self._job.id,
            seq=self.seq + 1,
            finish_reason=reason,
            text="".join(self._pieces),
            token_ids=self.tokens,
            logprobs=None if self._options.top_logprobs is None else self._logprobs,
            usage=Usage(
                prompt_tokens=len(record.prompt_token_ids), completion_tokens=len(self.tokens)
            ),
            metrics=metrics,
            metadata=verbatim(record.metadata_json),
            request_hash=self._job.request_hash,
        )
        return [*events, done]

    def fail(self, refusal: RefusalError) -> Error:
        job = self._job
        return refusal.event(job.id, job.request_hash, self.seq + 1, job.record.metadata_json)

    def _screen(self, text: str) -> str:
        if len(self.tokens) <= self._options.min_tokens:
            return text
        text = self._stops.push(text)
        if self._stops.matched:
            self.finish_reason = "stop"
        return text

    def _held_text(self) -> str:
        if self._stops.matched:
            return ""
        return self._screen(self._text.flush()) + self._stops.flush()

    def _token_event(self, text: str, tokens: list[int], logprobs: list[Logprob] | None) -> Token:
        self.seq += 1
        self._pieces.append(text)
        return Token(
            id=self._job.id,
            seq=self.seq,
            text=text,
            token_ids=tokens,
            part="content",
            logprobs=logprobs,
        )
