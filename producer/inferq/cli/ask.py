"""`inferq ask`."""

import json
import sys
from contextlib import closing
from typing import Annotated

import msgspec

from inferq.cli.options import Command, QueueOptions, about, argument
from inferq.cli.terminal import complain, printable
from inferq.client import Client
from inferq.errors import InferqError, NoWorkerError
from inferq.protocol import NORMAL_CLASS, Done, Token

_WORKER_WAIT_S = 3


class AskOptions(QueueOptions, kw_only=True):
    text: Annotated[str, argument("The question, in quotes, or - for standard input.")]
    system: Annotated[str | None, about("A system message.")] = None
    raw: Annotated[bool, about("Continue the text, with no chat template.")] = False
    max_tokens: Annotated[int | None, about("The longest answer.")] = None
    temperature: Annotated[float | None, about("0 is greedy.")] = None
    seed: Annotated[int | None, about("Makes the answer repeatable.")] = None
    request_class: Annotated[str, about("high, normal, low, or a named class.")] = NORMAL_CLASS
    json: Annotated[bool, about("Print each event as a line of JSON.")] = False


def ask(options: AskOptions) -> None:
    """Send one request and print its stream."""
    with Client(options.redis, options.queue, worker_wait=_WORKER_WAIT_S) as client:
        ticket = client.submit(
            _input(options),
            max_tokens=options.max_tokens,
            temperature=options.temperature,
            seed=options.seed,
            request_class=options.request_class,
        )
        try:
            with closing(client.stream(ticket)) as events:
                for event in events:
                    _show(event, options.json)
        except NoWorkerError:
            client.cancel(ticket)
            raise


def _input(options: AskOptions) -> dict[str, object]:
    text = options.text
    if text == "-":
        try:
            text = sys.stdin.buffer.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InferqError(f"standard input is not UTF-8, at byte {error.start}") from None
    messages = [{"role": "system", "content": options.system}] if options.system else []
    if not options.raw:
        return {"messages": [*messages, {"role": "user", "content": text}]}
    if messages:
        raise InferqError("--system needs the chat template, which --raw leaves out")
    return {"prompt": text}


def _show(event: object, as_json: bool) -> None:
    if as_json:
        print(json.dumps(msgspec.to_builtins(event)), flush=True)
    elif isinstance(event, Token) and event.part == "thinking":
        print(printable(event.text), end="", flush=True, file=sys.stderr)
    elif isinstance(event, Token):
        print(printable(event.text) if sys.stdout.isatty() else event.text, end="", flush=True)
    elif isinstance(event, Done):
        print(flush=True)
        if event.finish_reason != "stop":
            complain(f"the answer was cut short ({event.finish_reason})")


COMMAND = Command("ask", AskOptions, ask)
