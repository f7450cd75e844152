"""OpenAI's request and response bodies, to and from ours. Most fields have the same name."""

import time
from collections.abc import Container
from typing import Any

import msgspec

from inferq.errors import InvalidRequestError, RequestError
from inferq.protocol import BASE_ADAPTER, Choice, Done, Error, Logprob, TopLogprob, Usage

Body = dict[str, Any]

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
# Fields that we have no use for, each with the values that ask for nothing.
_IDLE: dict[str, tuple[object, ...]] = {
    "echo": (False,),
    "best_of": (1,),
    "store": (False,),
    "suffix": ("",),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
}
# They label a request for its sender.
_LABELS = ("user", "safety_identifier", "metadata")
_EFFORTS = {"none": 0, "minimal": 64, "low": 512, "medium": 2048, "high": 8192}
# OpenAI's clients know no others.
_REASONS = {"stop": "stop", "tool_calls": "tool_calls"}


def to_request(url: object, body: object, adapters: Container[str]) -> Body:
    """A model that is none of the queue's adapters is left for the worker to check."""
    if url not in (CHAT, COMPLETIONS, EMBEDDINGS):
        raise _refusal("url", f"must be {CHAT}, {COMPLETIONS} or {EMBEDDINGS}")
    if not isinstance(body, dict):
        raise _refusal("body", "must be a JSON object")
    fields = {name: value for name, value in body.items() if value is not None}
    for name in fields.keys() & _IDLE:
        if fields.pop(name) not in _IDLE[name]:
            raise _refusal(name, "is not supported", "unsupported")
    for name in fields.keys() & {"id", "task"}:
        raise _refusal(name, "unknown field")
    model = str(fields.get("model", "")).partition("@")[0]
    if model == BASE_ADAPTER or model in adapters:
        if "adapter" in fields:
            raise _refusal("adapter", "cannot be combined with an adapter as the model")
        fields["adapter"] = fields.pop("model")
    if labels := {name: fields.pop(name) for name in _LABELS if name in fields}:
        fields["metadata"] = labels
    fields.pop("stream_options", None)
    for theirs, ours in (("max_completion_tokens", "max_tokens"), ("prompt_cache_key", "session")):
        if theirs in fields:
            value = fields.pop(theirs)
            if fields.setdefault(ours, value) != value:
                raise _refusal(theirs, f"differs from {ours}")
    return {CHAT: _chat, COMPLETIONS: _completion, EMBEDDINGS: _embedding}[str(url)](fields)


def _chat(fields: Body) -> Body:
    if "messages" not in fields:
        raise _refusal("messages", "is required")
    if (effort := fields.pop("reasoning_effort", None)) is not None:
        if str(effort) not in _EFFORTS:
            raise _refusal("reasoning_effort", f"must be one of {', '.join(_EFFORTS)}")
        for name in fields.keys() & {"enable_thinking", "thinking_budget"}:
            raise _refusal("reasoning_effort", f"cannot be combined with {name}")
        fields |= {"enable_thinking": effort != "none", "thinking_budget": _EFFORTS[effort]}
    wants_logprobs = fields.get("logprobs") or fields.get("top_logprobs")
    return fields | ({"logprob_tokens": True} if wants_logprobs else {})


def _completion(fields: Body) -> Body:
    prompt = fields.pop("prompt", None)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise _refusal("prompt", "send one prompt a request", "unsupported")
        (prompt,) = prompt
    if prompt is None:
        raise _refusal("prompt", "is required")
    fields["prompt_token_ids" if isinstance(prompt, list) else "prompt"] = prompt
    if (count := fields.pop("logprobs", False)) is not False:
        if count is not True and fields.setdefault("top_logprobs", count) != count:
            raise _refusal("logprobs", "differs from top_logprobs")
        fields |= {"logprob_tokens": True}
    return {"max_tokens": 16} | fields


def _embedding(fields: Body) -> Body:
    return fields | {"task": "embed"}


def unanswered(done: Done) -> RequestError | None:
    """OpenAI's bodies cannot say that a request ended before it had any output."""
    if done.finish_reason in ("timeout", "cancelled") and not done.token_ids:
        cause = f"the request ended with no output ({done.finish_reason})"
        return RequestError(cause, done.finish_reason, retryable=True)
    return None


def response_body(url: str, body: Body, done: Done) -> Body:
    head = {"model": body.get("model") or "", "usage": usage_body(done.usage)}
    if url == EMBEDDINGS:
        vectors = enumerate(done.embeddings or ())
        data = [{"object": "embedding", "index": i, "embedding": v} for i, v in vectors]
        return head | {"object": "list", "data": data}
    shape = _chat_choice if url == CHAT else _text_choice
    return head | {
        "id": done.id,
        "object": "chat.completion" if url == CHAT else "text_completion",
        "created": int(time.time()),
        "choices": [shape(choice) for choice in choices_of(done)],
    }


def choices_of(done: Done) -> list[Choice]:
    own = {name: getattr(done, name) for name in Choice.__struct_fields__ if name != "index"}
    return done.choices or [Choice(index=0, **own)]


def usage_body(usage: Usage) -> Body:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def error_body(error: Error | RequestError) -> Body:
    message = error.message if isinstance(error, Error) else str(error)
    ours = error.code in ("internal", "no_progress", "poison") or error.retryable
    kind = "server_error" if ours else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": error.field, "code": error.code}}


def finish_reason(ours: str) -> str:
    return _REASONS.get(ours, "length")


def chat_logprobs(logprobs: list[Logprob] | None) -> Body | None:
    def entry(each: Logprob | TopLogprob) -> Body:
        # A token that is part of a character has no text of its own.
        text = each.token or ""
        raw = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": each.logprob, "bytes": raw}

    content = [entry(e) | {"top_logprobs": list(map(entry, e.top))} for e in logprobs or ()]
    return None if logprobs is None else {"content": content}


def text_logprobs(logprobs: list[Logprob] | None, offset: int = 0) -> Body | None:
    if logprobs is None:
        return None
    offsets = []
    for entry in logprobs:
        offsets.append(offset)
        offset += len(entry.token or "")
    return {
        "tokens": [entry.token for entry in logprobs],
        "token_logprobs": [entry.logprob for entry in logprobs],
        "top_logprobs": [{top.token: top.logprob for top in entry.top} for entry in logprobs],
        "text_offset": offsets,
    }


def _chat_choice(choice: Choice) -> Body:
    message: Body = {"role": "assistant", "content": choice.text}
    if choice.thinking:
        message["reasoning_content"] = choice.thinking
    if choice.tool_calls:
        message |= {
            "content": choice.text or None,
            "tool_calls": msgspec.to_builtins(choice.tool_calls),
        }
    return {
        "index": choice.index,
        "message": message,
        "logprobs": chat_logprobs(choice.logprobs),
        "finish_reason": finish_reason(choice.finish_reason),
    }


def _text_choice(choice: Choice) -> Body:
    return {
        "index": choice.index,
        "text": choice.text,
        "logprobs": text_logprobs(choice.logprobs),
        "finish_reason": finish_reason(choice.finish_reason),
    } | ({"reasoning_content": choice.thinking} if choice.thinking else {})


def _refusal(field: str, cause: str, code: str = "invalid_request") -> InvalidRequestError:
    return InvalidRequestError(f"{field}: {cause}", code, field)
