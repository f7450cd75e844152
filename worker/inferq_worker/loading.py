"""From a model's files and the options to a model that is ready to serve."""

from concurrent.futures import ThreadPoolExecutor

from inferq_worker import host
from inferq_worker.intake.profile import Profile
from inferq_worker.kernels.batch import Batch
from inferq_worker.kernels.choice import cpu_kernels
from inferq_worker.loaded import LoadedModel
from inferq_worker.models.architecture import read_architecture
from inferq_worker.models.decoder import Decoder
from inferq_worker.models.defaults import eos_token_ids, request_defaults
from inferq_worker.models.files import ModelFiles
from inferq_worker.models.tokenizer import load_tokenizer
from inferq_worker.models.weights import Checkpoint
from inferq_worker.output.text import Vocabulary
from inferq_worker.runner.cache import bytes_per_token
from inferq_worker.runner.model_runner import ModelRunner
from inferq_worker.scheduler.blocks import BlockPool
from inferq_worker.scheduler.scheduler import Scheduler
from inferq_worker.settings import ModelOptions
from inferq_worker.sizing import CPU_LIMITS, cache_blocks, context_length, step_limits

_DEFAULT_CACHE_BYTES = 4 << 30


def load_model(files: ModelFiles, options: ModelOptions) -> LoadedModel:
    shape = read_architecture(files)
    defaults = request_defaults(files)
    tokenizer = load_tokenizer(files.folder)
    kernels = cpu_kernels(options.kernels, options.threads or host.usable_cores())
    limits = step_limits(options, CPU_LIMITS)
    context = context_length(options, shape.context)
    weights = Checkpoint(files)
    with ThreadPoolExecutor(1) as background:
        fingerprint = background.submit(files.fingerprint)
        model = Decoder(shape, weights, kernels, context)

    memory, per_token = host.usable_memory(), bytes_per_token(model)
    blocks = cache_blocks(
        options,
        useful=limits.max_batch_size * (context + options.block_size),
        affordable=min(_DEFAULT_CACHE_BYTES, memory // 4) // per_token,
        possible=memory // per_token,
    )
    cache_tokens = blocks * options.block_size
    batch = Batch(limits.max_batch_tokens, limits.max_batch_size, context, options.block_size)
    eos = eos_token_ids(files, tokenizer)
    return LoadedModel(
        runner=ModelRunner(model, batch, cache_tokens),
        scheduler=Scheduler(limits, BlockPool(blocks, options.block_size)),
        vocabulary=Vocabulary(tokenizer.backend_tokenizer),
        profile=Profile(
            model=files.name,
            vocab_size=shape.vocab_size,
            context=min(context, cache_tokens),
            context_limit="KV cache" if cache_tokens < context else "context",
            eos_token_ids=[token for token in eos if 0 <= token < shape.vocab_size],
            defaults=defaults,
        ),
        fingerprint=fingerprint.result(),
        kernels=kernels.name,
        exact=kernels.exact,
    )
