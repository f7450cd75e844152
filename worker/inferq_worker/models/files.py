"""A model's files, from a folder or the hub."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

from inferq.errors import InferqError

log = structlog.get_logger()

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_VOCABULARY_PARTS = ("tokenizer.model", "vocab.json", "merges.txt", "vocab.txt", "spiece.model")
_PROMPT_FILES = ("generation_config.json", "chat_template.jinja")
_IMAGE_FILES = ("preprocessor_config.json", "processor_config.json")
_EMBEDDER_FILES = ("config_sentence_transformers.json", "sentence_bert_config.json")


class ModelError(InferqError):
    """The model cannot be found, read or run."""


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path

    def json(self, filename: str) -> dict[str, Any]:
        """The file's object, empty if there is no such file."""
        path = self.folder / filename
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {filename} of {self.name}: {error}") from None
        if not isinstance(content, dict):
            raise ModelError(f"{filename} of {self.name} is not a JSON object")
        return content

    def modules(self) -> list[tuple[str, str]]:
        """The class and the folder of each part that sentence-transformers' modules.json lists."""
        path = self.folder / "modules.json"
        try:
            listed = json.loads(path.read_bytes()) if path.exists() else []
            return [(each["type"].rpartition(".")[2], each["path"]) for each in listed]
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ModelError(f"cannot read modules.json of {self.name}: {error!r}") from None

    def module_files(self) -> list[str]:
        files = {"Pooling": ["config.json"], "Dense": ["config.json", _WEIGHTS]}
        return [f"{path}/{name}" for kind, path in self.modules() for name in files.get(kind, ())]

    def shard_names(self) -> list[str]:
        if (self.folder / _WEIGHTS).exists():
            return [_WEIGHTS]
        names = sorted(set(self.json(_INDEX).get("weight_map", {}).values()))
        if not names:
            raise ModelError(f"{self.name} has no {_WEIGHTS}; other formats are not loaded")
        return names

    def fingerprint(self, quantize: str | None = None) -> str:
        """Covers the weights, their precision, the configs and the tokenizer."""
        whole = (self.folder / "tokenizer.json").exists()
        vocabulary = ["tokenizer.json"] if whole else _VOCABULARY_PARTS
        others = [*_IMAGE_FILES, *_EMBEDDER_FILES, *self.module_files()]
        digest = hashlib.sha256((quantize or "").encode())
        for name in (
            "config.json",
            *vocabulary,
            *_TOKENIZER_SETTINGS,
            *self.shard_names(),
            *others,
        ):
            if (self.folder / name).exists():
                with (self.folder / name).open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:32]


def find_model(name: str, revision: str | None = None) -> ModelFiles:
    """Downloads what the cache lacks."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return _download(name, revision)
    if revision:
        raise ModelError(f"--revision applies to hub models, and {name} is a folder")
    if not (folder / "config.json").exists():
        raise ModelError(f"the folder {name} has no config.json")
    return ModelFiles(name, folder)


def _download(name: str, revision: str | None) -> ModelFiles:
    try:
        files = ModelFiles(
            name, Path(hf_hub_download(name, "config.json", revision=revision)).parent
        )
    except (OSError, EntryNotFoundError, HFValidationError) as error:
        wanted = f"{name!r} at revision {revision!r}" if revision else repr(name)
        raise ModelError(
            f"cannot find the model {wanted}: it is not a folder, and {hub_trouble(error)}"
        ) from None
    # File by file, since some mirrors refuse to list a repository.
    for filename in (*_TOKENIZER_SETTINGS, *_PROMPT_FILES):
        _fetch(files, filename)
    if "vision_config" in files.json("config.json"):
        for filename in (*_IMAGE_FILES, "chat_template.json"):
            _fetch(files, filename)
    if _fetch(files, "modules.json"):
        for filename in (*_EMBEDDER_FILES, *files.module_files()):
            _fetch(files, filename)
    if not _fetch(files, "tokenizer.json"):
        for filename in _VOCABULARY_PARTS:
            _fetch(files, filename)
    if not _fetch(files, _WEIGHTS):
        _fetch(files, _INDEX)
        for filename in files.shard_names():
            _fetch(files, filename)
    return files


def _fetch(files: ModelFiles, filename: str) -> bool:
    """Whether the repository has the file. A snapshot's folder is named for its commit."""
    try:
        hf_hub_download(files.name, filename, revision=files.folder.name)
    except (OSError, EntryNotFoundError) as error:
        status = _http_status(error)
        if status not in (None, 403, 404) or not isinstance(error, EntryNotFoundError):
            raise ModelError(f"cannot download {filename}: {hub_trouble(error)}") from None
        if status is None and error.__cause__:
            log.warning("the hub is unreachable, so this file is taken as absent", file=filename)
        return False
    return True


def _http_status(error: BaseException) -> int | None:
    for candidate in (error, error.__cause__):
        if isinstance(candidate, HfHubHTTPError):
            return candidate.response.status_code
    return None


def hub_trouble(error: BaseException) -> str:
    if isinstance(error, HFValidationError):
        return "not a hub name such as HuggingFaceTB/SmolLM2-360M-Instruct"
    if status := _http_status(error):
        return f"the hub answered {status} (check the name; a gated model needs HF_TOKEN)"
    return f"the hub could not be read ({type(error.__cause__ or error).__name__})"
