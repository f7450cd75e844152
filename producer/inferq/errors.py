"""Everything that the clients raise. Each message is one line that a user can act on."""

from typing import Any

from inferq.protocol import Ack, Done, Error

_CALLER_FAULTS = {
    "invalid_request",
    "too_large",
    "context_overflow",
    "unsupported",
    "unknown_adapter",
}


class InferqError(Exception):
    pass


class RedisUnavailableError(InferqError):
    """Redis could not be reached, or refused a command."""


class NoWorkerError(InferqError):
    """The queue has no live worker. The request stays queued."""


class WaitTimeoutError(InferqError, TimeoutError):
    """The caller's `timeout` ran out. The request goes on."""


class BacklogFullError(InferqError):
    """The queue has reached the client's `max_backlog`. Nothing was submitted."""


class RequestLostError(InferqError):
    """Redis holds neither the request nor its last event."""


class IdConflictError(InferqError):
    """The id already names a different request."""


class OutputError(InferqError):
    """The answer is not the whole thing that was asked for. `done` is its last event."""

    def __init__(self, message: str, done: Done | None = None) -> None:
        super().__init__(message)
        self.done = done


class ControlError(InferqError):
    """A worker refused a control message, or did not answer. `acks` has the answers, by worker."""

    def __init__(self, message: str, acks: dict[str, Ack] | None = None) -> None:
        super().__init__(message)
        self.acks = acks or {}


class RequestError(InferqError):
    """The request ended with an `error` event."""

    def __init__(
        self,
        message: str,
        code: str = "internal",
        field: str | None = None,
        retryable: bool = False,
        metadata: Any = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.field = field
        self.retryable = retryable
        self.metadata = metadata


class InvalidRequestError(RequestError):
    """The request cannot be served as it is written."""


def error_from_event(event: Error) -> RequestError:
    kind = InvalidRequestError if event.code in _CALLER_FAULTS else RequestError
    return kind(event.message, event.code, event.field, event.retryable, event.metadata)
