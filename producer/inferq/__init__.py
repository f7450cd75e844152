"""Send requests to inferq workers through Redis, and read their answers."""

from inferq.adapters import Adapters
from inferq.async_client import AsyncClient
from inferq.client import Client
from inferq.errors import (
    BacklogFullError,
    ControlError,
    IdConflictError,
    InferqError,
    InvalidRequestError,
    NoWorkerError,
    OutputError,
    RedisUnavailableError,
    RequestError,
    RequestLostError,
    WaitTimeoutError,
)
from inferq.protocol import Ack, Done, Request, Start, Token, ToolCall, WorkerStatus
from inferq.ticket import Ticket

__all__ = [
    "Ack",
    "Adapters",
    "AsyncClient",
    "BacklogFullError",
    "Client",
    "ControlError",
    "Done",
    "IdConflictError",
    "InferqError",
    "InvalidRequestError",
    "NoWorkerError",
    "OutputError",
    "RedisUnavailableError",
    "Request",
    "RequestError",
    "RequestLostError",
    "Start",
    "Ticket",
    "Token",
    "ToolCall",
    "WaitTimeoutError",
    "WorkerStatus",
]
