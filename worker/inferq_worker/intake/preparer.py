"""Checks a request and turns it into a record, or answers it."""

import re
from typing import Any

import msgspec

from inferq.protocol import (
    ADAPTER_PATTERN,
    BASE_ADAPTER,
    VERSION,
    Done,
    Request,
    Usage,
    request_hash,
)
from inferq_worker.intake.grammar import answer_rule
from inferq_worker.intake.options import resolve_options
from inferq_worker.intake.parsing import parse_request, read_label, read_webhook
from inferq_worker.intake.profile import Prepared, Profile, Rules
from inferq_worker.intake.prompt import Prompts
from inferq_worker.intake.tools import Toolbox
from inferq_worker.job import AdapterChoice, Record, RefusalError, verbatim

TASKS = ("generate", "render")
# `render` counts the tokens of a prompt that has yet to be trimmed.
_RENDER_CONTEXTS = 4


class Preparer:
    def __init__(self, tokenizer: Any, profile: Profile, rules: Rules) -> None:
        self._profile = profile
        self._rules = rules
        self._tokenizer = tokenizer
        self._prompts = Prompts(tokenizer, profile.vocab_size, rules)

    def prepare(self, entry_id: str, payload: bytes) -> Prepared:
        label = _label(entry_id, payload)
        metadata = label.metadata_json
        try:
            request = self._parse(payload)
            toolbox = Toolbox(request, self._prompts.template.style.calls, self._tokenizer)
            if request.task == "render":
                return _answered(label, self._render(request, label, metadata))
            record = self._record(request, toolbox, f"{label.id} {entry_id}", metadata)
        except RefusalError as refusal:
            return _answered(label, refusal.event(label.id, label.request_hash, 1, metadata))
        return msgspec.structs.replace(label, record=record)

    def _parse(self, payload: bytes) -> Request:
        if len(payload) > (limit := self._rules.max_request_bytes):
            cause = f"the request is {len(payload)} bytes, and the limit is {limit}"
            raise RefusalError("json", cause, "too_large")
        request = parse_request(payload)
        if request.v not in (None, VERSION):
            raise RefusalError("v", f"this worker speaks protocol {VERSION}", "unsupported")
        if request.task not in (None, *TASKS):
            code = "unsupported" if request.task in ("embed", "rerank") else "invalid_request"
            raise RefusalError("task", f"this worker serves {' and '.join(TASKS)}", code)
        if request.model not in (None, self._profile.model):
            raise RefusalError("model", f"this queue serves {self._profile.model}")
        return request

    def _record(
        self, request: Request, toolbox: Toolbox, origin: str, metadata: str | None
    ) -> Record:
        profile = self._profile
        prompt = self._prompts.read(request, profile.context - 1, profile.context_limit)
        for field in ("stop_token_ids", "logit_bias", "dry_sequence_breakers"):
            tokens = [token for token in getattr(request, field) or () if isinstance(token, int)]
            self._prompts.check_vocabulary(field, tokens)
        options = resolve_options(request, profile, self._rules, len(prompt.token_ids), origin)
        return Record(
            prompt_token_ids=prompt.token_ids,
            options=msgspec.structs.replace(
                options,
                grammar=toolbox.grammar(answer_rule(request)),
                calls=toolbox.calls,
                thinking=self._prompts.thinker.resolve(request, prompt.token_ids),
            ),
            stream=request.stream is not False,
            timeout_s=request.timeout_s or self._rules.timeout_s,
            metadata_json=metadata,
            traceparent=request.traceparent,
            cache_salt=request.cache_salt or "",
            in_session=bool(request.session),
            adapter=_adapter(request.adapter),
        )

    def _render(self, request: Request, label: Prepared, metadata: str | None) -> Done:
        prompt = self._prompts.read(
            request, _RENDER_CONTEXTS * self._profile.context, "render task"
        )
        return Done(
            id=label.id,
            seq=1,
            finish_reason="stop",
            text=self._prompts.text_of(prompt),
            token_ids=prompt.token_ids,
            usage=Usage(prompt_tokens=len(prompt.token_ids), completion_tokens=0),
            metadata=verbatim(metadata),
            request_hash=label.request_hash,
        )


def prepare_failure(entry_id: str, payload: bytes, cause: str) -> Prepared:
    """The answer to a request that `Preparer` did not survive."""
    label = _label(entry_id, payload)
    refusal = RefusalError(None, cause, "internal")
    return _answered(label, refusal.event(label.id, label.request_hash, 1, label.metadata_json))


def _label(entry_id: str, payload: bytes) -> Prepared:
    request_id, metadata = read_label(payload)
    webhook = read_webhook(payload) if b'"webhook"' in payload else None
    return Prepared(request_id or entry_id, request_hash(payload), None, None, webhook, metadata)


def _adapter(asked: str | None) -> AdapterChoice | None:
    if asked is None:
        return None
    found = re.fullmatch(rf"({ADAPTER_PATTERN})(?:@(\w{{1,64}}))?", asked)
    if not found or (found[1] == BASE_ADAPTER and found[2]):
        raise RefusalError("adapter", "must be a name, or name@version")
    return AdapterChoice(found[1], found[2])


def _answered(label: Prepared, event: msgspec.Struct) -> Prepared:
    return msgspec.structs.replace(label, answer=msgspec.json.encode(event).decode())
