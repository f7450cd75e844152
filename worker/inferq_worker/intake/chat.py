"""Messages to text, through the model's own chat template."""

import inspect
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

import jinja2

from inferq_worker.intake.parsing import unknown_field
from inferq_worker.job import RefusalError

_ROLES = ("system", "user", "assistant", "tool", "developer")
# Most templates pair a result with its call by order, so `tool_call_id` may go unused.
_EXTRAS = ("name", "tool_calls", "tool_call_id", "reasoning_content")
_DROPPED = "this model's chat template would drop it"
_MEDIA = ("image_url", "image", "input_audio", "audio_url", "video_url", "file")
_SWITCHES = ("add_generation_prompt", "continue_final_message")


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.chat_template
        self._source: str = (source.get("default") if isinstance(source, dict) else source) or ""
        self._words = set(re.findall(r"\w+", self._source))
        # Among these is `chat_template`: a request must not bring code of its own.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._variables = _names(self._source) - {"messages", *arguments}

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        if not self._source:
            cause = "this model has no chat template; send prompt instead"
            raise RefusalError("messages", cause, "unsupported")
        if not messages:
            raise RefusalError("messages", "is empty")
        conversation = [
            self._clean(f"messages[{i}]", message) for i, message in enumerate(messages)
        ]
        variables = self._checked(variables)
        variables.setdefault("add_generation_prompt", not variables.get("continue_final_message"))
        text = self._apply(conversation, variables)
        for name in ("name", "tool_calls"):
            having = [i for i, message in enumerate(conversation) if name in message]
            if having and text == self._apply_without(name, conversation, variables):
                raise RefusalError(f"messages[{having[0]}].{name}", _DROPPED, "unsupported")
        return text

    def _apply(self, conversation: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(conversation, tokenize=False, **variables)
            )
        except Exception as error:
            raise RefusalError("messages", f"the chat template refused them: {error}") from None

    def _apply_without(
        self, name: str, conversation: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str | None:
        stripped = [{k: v for k, v in message.items() if k != name} for message in conversation]
        with suppress(RefusalError):
            return self._apply(stripped, variables)
        return None

    def _checked(self, variables: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in variables.items() if value is not None}
        for name, value in given.items():
            field = f"chat_template_kwargs.{name}"
            if name in _SWITCHES and not isinstance(value, bool):
                raise RefusalError(field, "must be true or false")
            if name not in _SWITCHES and name not in self._variables:
                raise RefusalError(field, "is not a variable of this model's chat template")
        return given

    def _clean(self, path: str, message: dict[str, Any]) -> dict[str, Any]:
        extras = {
            name: value
            for name, value in message.items()
            if name not in ("role", "content") and value not in (None, [], {})
        }
        for name in extras:
            if name not in _EXTRAS:
                raise unknown_field(f"{path}.{name}", name, ("role", "content", *_EXTRAS))
            # Templates that know it leave it out of earlier turns on purpose.
            if name == "reasoning_content" and name not in self._words:
                raise RefusalError(f"{path}.{name}", _DROPPED, "unsupported")
        role, content = message.get("role"), message.get("content")
        if role not in _ROLES:
            raise RefusalError(f"{path}.role", f"must be one of {', '.join(_ROLES)}")
        if role == "developer" and role not in self._words:
            role = "system"
        if content is None and role == "assistant":
            content = ""
        return {"role": role, "content": _text(f"{path}.content", content), **extras}


def _text(path: str, content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RefusalError(path, "must be a string or a list of text parts")
    return "".join(_part_text(f"{path}[{i}]", part) for i, part in enumerate(content))


def _part_text(path: str, part: object) -> str:
    match part:
        case str(text):
            return text
        case {"type": "text", "text": str(text), **others}:
            for name, value in others.items():
                if value is not None:
                    raise unknown_field(f"{path}.{name}", str(name), ("type", "text"))
            return text
        case {"type": str(kind)} if kind in _MEDIA:
            raise RefusalError(path, f"this model takes text, not {kind}", "unsupported")
    raise RefusalError(path, 'must be {"type": "text", "text": "..."}')


def _names(source: str) -> set[str]:
    """The names in a template's code, less those of attributes and filters."""
    with suppress(jinja2.TemplateSyntaxError):
        tokens = [
            token[1:] for token in jinja2.Environment().lex(source) if token[1] != "whitespace"
        ]
        return {
            value
            for (_, before), (kind, value) in pairwise(tokens)
            if kind == "name" and before not in (".", "|")
        }
    return set()
