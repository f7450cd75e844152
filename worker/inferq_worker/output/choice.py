"""One of a request's answers: its text, and where it ends."""

from inferq.protocol import Choice, FinishReason, Logprob
from inferq_worker.job import Record
from inferq_worker.output.stops import StopStrings
from inferq_worker.output.text import TextStream, Vocabulary


class ChoiceText:
    def __init__(self, record: Record, vocabulary: Vocabulary) -> None:
        self._options = record.options
        self._text = TextStream(vocabulary, record.prompt_token_ids)
        self._stops = StopStrings(self._options.stop)
        self._pieces: list[str] = []
        self._logprobs: list[Logprob] = []
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None

    def append(self, token: int, logprob: Logprob | None) -> str:
        """The text that this token lets out."""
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
        self._pieces.append(text)
        return text

    def interrupt(self, reason: FinishReason) -> str:
        """Ends it if it has not ended. Returns the text that was held back."""
        if self.finish_reason:
            return ""
        self._pieces.append(self._held_text())
        self.finish_reason = reason
        return self._pieces[-1]

    def result(self, index: int) -> Choice:
        assert self.finish_reason
        return Choice(
            index=index,
            finish_reason=self.finish_reason,
            text="".join(self._pieces),
            token_ids=self.tokens,
            logprobs=None if self._options.top_logprobs is None else self._logprobs,
        )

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
