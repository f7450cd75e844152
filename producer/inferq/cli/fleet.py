"""`inferq pause`, `resume` and `drain`."""

import time
import uuid
from typing import Annotated

import msgspec
from msgspec import Meta

from inferq.cli.options import Command, QueueOptions, about
from inferq.cli.terminal import printable
from inferq.client import Client
from inferq.connection import Endpoint
from inferq.errors import InferqError, NoWorkerError
from inferq.keys import FIELD, Keys
from inferq.protocol import Ack, Control


class ControlOptions(QueueOptions, kw_only=True):
    worker: Annotated[str | None, about("The id of one worker. Default: all")] = None
    wait: Annotated[float, Meta(gt=0, le=3600), about("Seconds to wait for the answers.")] = 10


def _send(op: str, options: ControlOptions) -> None:
    with Client(options.redis, options.queue) as client:
        live = set(client.workers())
    silent = live & {options.worker} if options.worker else live
    if not silent:
        known = f"; its workers are {', '.join(sorted(live))}" if live else ""
        raise NoWorkerError(
            f"queue {options.queue!r} has no worker {options.worker or 'at all'}{known}"
        )
    keys, message = Keys(options.queue), Control(id=uuid.uuid4().hex, op=op, worker=options.worker)
    deadline, position, refused = time.monotonic() + options.wait, b"0", set()
    with Endpoint(options.redis).session() as redis:
        redis.xadd(keys.control, {FIELD: msgspec.json.encode(message)})
        while silent and time.monotonic() < deadline:
            for _, entries in redis.xread({keys.acks(message.id): position}, block=200) or ():
                position = entries[-1][0]
                for _, fields in entries:
                    ack = msgspec.json.decode(fields[FIELD], type=Ack)
                    print(printable(f"{ack.worker}: {ack.message}"))
                    silent.discard(ack.worker)
                    refused |= set() if ack.ok else {ack.worker}
    if silent or refused:
        raise InferqError(f"{op} was not confirmed by {', '.join(sorted(silent | refused))}")


def pause(options: ControlOptions) -> None:
    """Have workers stop taking requests. Those that they hold go on."""
    _send("pause", options)


def resume(options: ControlOptions) -> None:
    """Have paused workers take requests again."""
    _send("resume", options)


def drain(options: ControlOptions) -> None:
    """Have workers finish their running requests, and exit."""
    _send("drain", options)


COMMANDS = [Command(run.__name__, ControlOptions, run) for run in (pause, resume, drain)]
