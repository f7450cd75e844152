"""A model's tokenizer, as transformers builds it."""

from pathlib import Path
from typing import Any

from inferq_worker.models.files import ModelError


def load_tokenizer(folder: Path) -> Any:
    # Imported late: the intake process first arranges to leave torch out.
    from transformers import AutoTokenizer

    if not any(
        (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    ):
        raise ModelError(f"{folder} has no tokenizer.json")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"cannot load the tokenizer in {folder}: {error}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(f"{type(tokenizer).__name__} is not built on the tokenizers library")
    return tokenizer
