"""The tokens that `repetition_penalty` applies to."""

from array import array
from collections.abc import Iterable


class SeenTokens:
    """Each distinct token of the prompt and the output, once, ready to copy to a kernel."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self._known = set(prompt)
        self.tokens = array("i", self._known)

    def add(self, token: int) -> None:
        if token not in self._known:
            self._known.add(token)
            self.tokens.append(token)
