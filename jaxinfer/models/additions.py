"""What the options add to a language model: its vision tower, and adapters."""

from collections.abc import Sequence
from dataclasses import replace

from jaxinfer.errors import CheckpointError, UsageError
from jaxinfer.formats.checkpoint import Checkpoint
from jaxinfer.formats.peft import Adapter, open_adapter, read_adapter
from jaxinfer.formats.transforms import with_dummy_weights
from jaxinfer.models.adapters import AdapterSlots, adaptable_shapes, adapted, with_factors
from jaxinfer.models.architectures import ARCHITECTURES
from jaxinfer.models.checkpoints import describe_model
from jaxinfer.models.description import ModelDescription
from jaxinfer.models.vision.description import describe_tower
from jaxinfer.options import EngineOptions

_USUAL_SPARE_SLOTS, _USUAL_SPARE_RANK = 4, 16


def describe_stored(checkpoint: Checkpoint, options: EngineOptions, *, has_requests: bool = True) -> ModelDescription:
    """All that the options ask to run, as the files hold it: nothing is quantized yet.

    Without requests, which could choose among adapters, the one that is named is always applied.
    """
    model = describe_model(checkpoint, EngineOptions(), with_mtp=options.wants_mtp)
    return with_tower(_with_adapters(model, options, has_requests), options)


def open_adapter_for(model: ModelDescription, path: str, download_dir: str | None) -> Adapter:
    names = ARCHITECTURES[model.config.model_type].safetensors
    return open_adapter(path, names, model.checkpoint.config, download_dir)


def with_tower(model: ModelDescription, options: EngineOptions) -> ModelDescription:
    """A tower that cannot be used never keeps the language model from running, unless it was asked for."""
    openers, families = model.checkpoint.towers, ARCHITECTURES[model.config.model_type].towers
    if options.mmproj and not families:
        raise UsageError(f"jaxinfer has no vision tower for {model.config.model_type} models. Leave out --mmproj.")
    if model.pooling.task != "generate":
        return model
    if not openers:
        # Few models that a GGUF calls Llama have a tower.
        is_gguf = any(file.name.lower().endswith(".gguf") for file in model.checkpoint.files)
        may_have_one = is_gguf and families and model.config.model_type != "llama" and not options.language_model_only
        why = "no mmproj file is beside the GGUF. If the model has one, name it with --mmproj."
        return replace(model, why_no_tower=why) if may_have_one else model
    if not families:
        return replace(model, why_no_tower="jaxinfer has none for this architecture.")
    if options.language_model_only or options.limit_mm_per_prompt == 0:
        return replace(model, why_no_tower="the options ask for the language model alone.")
    faults = []
    for open_tower in openers:
        try:
            tower = describe_tower(open_tower(), families, model.config, options.image_max_tokens)
        except CheckpointError as fault:
            faults.append(fault)
            continue
        if options.load_format == "dummy":
            tower = replace(tower, checkpoint=with_dummy_weights(tower.checkpoint, options.seed or 0))
        return replace(model, tower=tower)
    if options.insists_on_images:
        raise CheckpointError(f"The vision tower cannot be used: {faults[0]}")
    return replace(model, why_no_tower=str(faults[0]))


def _with_adapters(model: ModelDescription, options: EngineOptions, has_requests: bool) -> ModelDescription:
    checkpoint, own_folder = model.checkpoint, model.checkpoint.adapter_folder
    if not (own_folder or options.wants_lora):
        return model
    if options.wants_lora and model.pooling.task != "generate":
        raise UsageError(
            f"{checkpoint.name} is {model.pooling.noun}, whose requests cannot choose an adapter. "
            "Name the adapter's folder as the model instead."
        )
    if options.wants_lora and not has_requests and (own_folder or len(options.lora_modules) != 1):
        raise UsageError(
            "This command applies one adapter to everything. Name just one, with --lora-modules or as the model. "
            "`serve` and Python's LLM choose among several."
        )
    named = dict(enumerate(options.lora_modules, int(has_requests)))
    held = {slot: open_adapter_for(model, path, options.download_dir) for slot, (_, path) in named.items()}
    if own_folder:
        held[0] = read_adapter(own_folder, ARCHITECTURES[model.config.model_type].safetensors, checkpoint.config)
    slots = AdapterSlots(
        adaptable_shapes(model.decoder),
        "float32" if options.dtype == "float32" else "float16",
        held,
        {name: slot for slot, (name, _) in named.items()},
    )
    if options.wants_lora and not options.lora_modules:
        if own_folder:
            raise UsageError(f"{checkpoint.name} is an adapter. For requests to choose one, name its base instead.")
        spare = range(1, 1 + (options.max_loras or _USUAL_SPARE_SLOTS))
        slots = replace(slots, spare=spare, spare_rank=options.max_lora_rank or _USUAL_SPARE_RANK)
    for adapter in held.values():
        slots.check(adapter, checkpoint.name, options.max_lora_rank)

    decoder = adapted(model.builder(model.config), slots)
    transforms = (*checkpoint.transforms, _fingerprint(slots, sorted(held)))
    return replace(
        model,
        checkpoint=with_factors(replace(checkpoint, transforms=transforms), decoder, slots),
        decoder=decoder,
        builder=lambda config: adapted(model.builder(config), slots),
        adapters=slots,
    )


def _fingerprint(slots: AdapterSlots, used: Sequence[int]) -> str:
    identities = [(slot, slots.held[slot].identity.hex()) for slot in used]
    return f"adapters-{identities}-{slots.spare}-{slots.spare_rank}-{slots.float_type}"
