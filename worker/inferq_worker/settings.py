"""The options of the commands that load a model."""

from typing import Annotated, Literal

from msgspec import Meta

from inferq.cli.options import Count, QueueOptions, about

DEMO_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_KERNELS = "auto; avx512, avx2 or neon; triton, or cublas, which is not exact; or reference."
_Device = Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
_Threads = Annotated[int, Meta(ge=1, le=1024)]
_BlockSize = Annotated[int, Meta(ge=16, le=1024, multiple_of=16)]
_Fraction = Annotated[float, Meta(gt=0, le=1)]
_Seconds = Annotated[float, Meta(ge=0, le=1e8)]
_Duration = Annotated[float, Meta(gt=0, le=1e8)]
_Lease = Annotated[float, Meta(ge=2, le=86_400)]
_LogLevel = Literal["debug", "info", "warning", "error"]
_LogFormat = Literal["auto", "console", "json"]


class ModelOptions(QueueOptions, kw_only=True):
    model: Annotated[str, about("A hub name or a folder.")] = ""
    revision: Annotated[str | None, about("A hub branch, tag or commit.")] = None
    device: Annotated[_Device, about("auto, cpu, cuda or cuda:N.")] = "auto"
    kernels: Annotated[str, about(_KERNELS)] = "auto"
    threads: Annotated[_Threads | None, about("CPU threads. Default: the usable cores")] = None
    max_model_len: Annotated[Count | None, about("Prompt and output tokens of a request.")] = None
    max_batch_size: Annotated[Count | None, about("Requests that run at once.")] = None
    max_batch_tokens: Annotated[Count | None, about("Tokens in one step.")] = None
    max_prefill_tokens: Annotated[Count | None, about("Tokens of one prompt in one step.")] = None
    kv_cache_tokens: Annotated[Count | None, about("The size of the KV pool.")] = None
    block_size: Annotated[_BlockSize, about("Tokens in a KV block: a multiple of 16.")] = 16
    always_mixed: Annotated[bool, about("Prefill and decode in one pass. On by default.")] = True
    gpu_memory_fraction: Annotated[_Fraction, about("This worker's share of the GPU.")] = 0.9
    gpu_lease_dir: Annotated[str, about("Where workers register their shares.")] = (
        "/tmp/inferq-gpus"
    )


class WorkerOptions(ModelOptions, kw_only=True):
    lease: Annotated[_Lease, about("Seconds of silence before another worker takes over.")] = 10
    grace: Annotated[_Seconds, about("Seconds from SIGTERM to handing requests over.")] = 8
    retention: Annotated[_Duration, about("Seconds that events outlive their request.")] = 600
    request_timeout: Annotated[_Duration | None, about("The default of timeout_s.")] = None
    max_request_bytes: Annotated[Count, about("The size of the largest request.")] = 8 << 20
    log_level: Annotated[_LogLevel, about("debug, info, warning or error.")] = "info"
    log_format: Annotated[_LogFormat, about("console, json, or auto: by the terminal.")] = "auto"


def given_model_options(options: ModelOptions) -> dict[str, object]:
    """The options that say how to load a model, where they differ from their defaults."""
    defaults = ModelOptions()
    names = set(ModelOptions.__struct_fields__) - set(QueueOptions.__struct_fields__)
    return {n: getattr(options, n) for n in names if getattr(options, n) != getattr(defaults, n)}
