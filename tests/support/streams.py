"""Requests to the scripted model, whose right answer is known."""

import uuid
from concurrent.futures import ThreadPoolExecutor

from inferq import Done
from support import wait_for
from support.scripted import expected_tokens

PROMPT = [10, 11]
SLOW = {"step_s": 0.01}


class Stream:
    """Submits a request, and follows it in the background as a producer would."""

    def __init__(self, client, max_tokens=150, **fields):
        self.fields = {"prompt_token_ids": PROMPT, "seed": 1, "max_tokens": max_tokens, **fields}
        self.id = uuid.uuid4().hex
        self.events = []
        ticket = client.submit(self.fields, id=self.id)
        self._reader = ThreadPoolExecutor(1).submit(self._follow, client, ticket)

    def _follow(self, client, ticket):
        for event in client.stream(ticket, timeout=120):
            self.events.append(event)

    def wait_tokens(self, count=3):
        target = len(self.events) + count
        wait_for(lambda: len(self.events) > target or self._reader.done())
        return self

    def assert_whole(self):
        """No gap, no repeat, one last event, and the tokens of an undisturbed run."""
        self._reader.result()
        *before, done = self.events
        assert isinstance(done, Done)
        assert [event.seq for event in self.events] == list(range(1, len(self.events) + 1))
        fields = self.fields
        seed = fields["seed"] or before[0].seed
        expected = expected_tokens(fields["prompt_token_ids"], seed, fields["max_tokens"])
        assert done.token_ids == expected
        if before:
            assert [token for event in before[1:] for token in event.token_ids] == expected
            assert "".join(event.text for event in before[1:]) == done.text
        return done

    def error(self):
        return self._reader.exception()
