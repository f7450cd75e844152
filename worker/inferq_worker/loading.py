"""From a model's files and the options to a model that is ready to serve."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from inferq.errors import InferqError
from inferq_worker.adapters.packing import pack
from inferq_worker.devices import Device, open_device
from inferq_worker.intake.profile import Profile
from inferq_worker.loaded import LoadedModel
from inferq_worker.models.architecture import Architecture, read_architecture
from inferq_worker.models.decoder import Decoder, decoder_targets
from inferq_worker.models.defaults import eos_token_ids, request_defaults
from inferq_worker.models.files import ModelFiles
from inferq_worker.models.targets import Targets
from inferq_worker.models.tokenizer import load_tokenizer
from inferq_worker.models.weights import Checkpoint, Weights
from inferq_worker.runner.cache import bytes_per_token
from inferq_worker.runner.model_runner import ModelRunner, is_out_of_memory
from inferq_worker.sampling.matchers import Grammars
from inferq_worker.scheduling import Resources, build_scheduler
from inferq_worker.settings import ModelOptions
from inferq_worker.sizing import cache_blocks, context_length, step_limits
from inferq_worker.vocabulary import Vocabulary


def load_model(files: ModelFiles, options: ModelOptions) -> LoadedModel:
    shape = read_architecture(files)
    defaults = request_defaults(files)
    tokenizer = load_tokenizer(files.folder)
    weights = Checkpoint(files)
    device = open_device(options)
    with ThreadPoolExecutor(1) as background:
        fingerprint = background.submit(files.fingerprint)
        try:
            runner, resources = build_runner(shape, weights, device, options)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise InferqError(f"{files.name} does not fit in the device's free memory") from None
    context = context_length(options, shape.context)
    cache_tokens = resources.blocks * options.block_size
    eos = eos_token_ids(files, tokenizer)
    packer = partial(pack, runner.model.targets, device.kernels, runner.model.dtype)
    return LoadedModel(
        runner=runner,
        scheduler=build_scheduler(options, resources, fingerprint.result()),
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
        kernels=device.kernels.name,
        exact=device.kernels.exact,
        grammars=Grammars(tokenizer.backend_tokenizer, shape.vocab_size),
        pack_adapter=packer if options.adapter_slots else None,
    )


def adapter_targets(files: ModelFiles) -> Targets:
    return decoder_targets(read_architecture(files), Checkpoint(files))


def build_runner(
    shape: Architecture, weights: Weights, device: Device, options: ModelOptions
) -> tuple[ModelRunner, Resources]:
    context, block_size = context_length(options, shape.context), options.block_size
    limits = step_limits(options, device.default_limits, context)
    model = Decoder(shape, weights, device.kernels, context, options.adapter_slots)
    sizes = (limits.max_batch_tokens, limits.max_batch_size, context, block_size)
    batches = [device.kernels.batch(*sizes) for _ in range(1 if options.always_mixed else 2)]
    runner = ModelRunner(model, batches)
    room, per_token = device.room(runner), bytes_per_token(model)
    blocks = cache_blocks(
        options,
        useful=limits.max_batch_size * (context + block_size),
        affordable=room.affordable // per_token,
        possible=room.possible // per_token,
    )
    memory = runner.allocate_cache(blocks)
    return runner, Resources(limits, blocks, memory, device.kernels.family, shape.doubling_position)
