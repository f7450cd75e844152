"""`inferq ask`."""

import importlib
import json
import sys
import uuid
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Annotated

import msgspec

from inferq.cli.options import Command, QueueOptions, about, argument
from inferq.cli.terminal import complain, printable
from inferq.client import Client
from inferq.errors import InferqError, NoWorkerError, RequestError
from inferq.protocol import NORMAL_CLASS, Done, Token

_WORKER_WAIT_S = 3
_SESSION = uuid.uuid4().hex


class AskOptions(QueueOptions, kw_only=True):
    text: Annotated[
        str | None, argument("The question, or - for standard input. With none, a chat.")
    ] = None
    system: Annotated[str | None, about("A system message.")] = None
    raw: Annotated[bool, about("Continue the text, with no chat template.")] = False
    max_tokens: Annotated[int | None, about("The longest answer.")] = None
    temperature: Annotated[float | None, about("0 is greedy.")] = None
    seed: Annotated[int | None, about("Makes the answer repeatable.")] = None
    request_class: Annotated[str, about("high, normal, low, or a named class.")] = NORMAL_CLASS
    json: Annotated[bool, about("Print each event as a line of JSON.")] = False


def ask(options: AskOptions) -> None:
    """Send one request and print its stream, or hold a conversation."""
    if options.raw and (options.system or options.text is None):
        raise InferqError("--raw leaves the chat template out, so it takes TEXT and no --system")
    messages = [{"role": "system", "content": options.system}] if options.system else []
    with Client(options.redis, options.queue, worker_wait=_WORKER_WAIT_S) as client:
        if options.text is None:
            return _converse(client, options, messages)
        text = _read_input() if options.text == "-" else options.text
        chat = {"messages": [*messages, {"role": "user", "content": text}]}
        _answer(client, options, {"prompt": text} if options.raw else chat, [])
    return None


def _converse(client: Client, options: AskOptions, messages: list[dict[str, str]]) -> None:
    """Ctrl-C ends an answer, and Ctrl-D the conversation."""
    if interactive := sys.stdin.isatty():
        # Importing it gives `input` its editing and history.
        with suppress(ImportError):
            importlib.import_module("readline")
    while True:
        try:
            question = {"role": "user", "content": input("> " if interactive else "")}
        except EOFError:
            return
        if not question["content"].strip():
            continue
        pieces: list[str] = []
        try:
            _answer_in_context(client, options, messages, question, pieces)
        except KeyboardInterrupt:
            print()
        except RequestError as error:
            if not interactive:
                raise
            complain(str(error))
            continue
        messages += [question, {"role": "assistant", "content": "".join(pieces)}]


def _answer_in_context(
    client: Client,
    options: AskOptions,
    history: list[dict[str, str]],
    question: dict[str, str],
    pieces: list[str],
) -> None:
    """Forgets the oldest turns, if the question fits without them."""
    first = 1 if options.system else 0
    for kept_from in range(first, len(history) + 1, 2):
        messages = [*history[:first], *history[kept_from:], question]
        try:
            _answer(client, options, {"messages": messages, "session": _SESSION}, pieces)
        except RequestError as error:
            if error.code != "context_overflow" or kept_from == len(history):
                raise
        else:
            del history[first:kept_from]
            return


def _answer(
    client: Client, options: AskOptions, fields: Mapping[str, object], pieces: list[str]
) -> None:
    ticket = client.submit(
        fields,
        max_tokens=options.max_tokens,
        temperature=options.temperature,
        seed=options.seed,
        request_class=options.request_class,
    )
    try:
        with closing(client.stream(ticket)) as events:
            for event in events:
                _show(event, options.json)
                if isinstance(event, Token) and event.part == "content":
                    pieces.append(event.text)
    except NoWorkerError:
        client.cancel(ticket)
        raise


def _read_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InferqError(f"standard input is not UTF-8, at byte {error.start}") from None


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
