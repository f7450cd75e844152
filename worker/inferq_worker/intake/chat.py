"""Messages to text, through the model's own chat template."""

import inspect
import re
from typing import Any

from inferq_worker.intake.parsing import unknown_field
from inferq_worker.job import RefusalError

_ROLES = ("system", "user", "assistant", "tool", "developer")
_EXTRAS = ("name", "tool_calls", "tool_call_id", "reasoning_content")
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
        self._variables = self._words - {"messages", *arguments}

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
        try:
            return str(
                self._tokenizer.apply_chat_template(conversation, tokenize=False, **variables)
            )
        except Exception as error:
            raise RefusalError("messages", f"the chat template refused them: {error}") from None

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
            # Most templates pair a result with its call by order, so the id may go unused.
            if name not in self._words and name != "tool_call_id":
                cause = "this model's chat template would drop it"
                raise RefusalError(f"{path}.{name}", cause, "unsupported")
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
