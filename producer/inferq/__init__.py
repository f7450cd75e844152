"""Send requests to inferq workers through Redis, and read their answers."""

from inferq.async_client import AsyncClient
from inferq.client import Client
from inferq.errors import (
    BacklogFullError,
    IdConflictError,
    InferqError,
    InvalidRequestError,
    NoWorkerError,
    RedisUnavailableError,
    RequestError,
    RequestLostError,
    WaitTimeoutError,
)
from inferq.protocol import Done, Request, Start, Token, WorkerStatus
from inferq.ticket import Ticket

__all__ = [
    "AsyncClient",
    "BacklogFullError",
    "Client",
    "Done",
    "IdConflictError",
    "InferqError",
    "InvalidRequestError",
    "NoWorkerError",
    "RedisUnavailableError",
    "Request",
    "RequestError",
    "RequestLostError",
    "Start",
    "Ticket",
    "Token",
    "WaitTimeoutError",
    "WorkerStatus",
]
