"""Says what a plan gave up and how to get it back, or why nothing fits."""

from collections import Counter
from collections.abc import Iterator, Sequence

from jaxinfer.models.config import ModelConfig
from jaxinfer.options import EngineOptions
from jaxinfer.planner import estimates
from jaxinfer.planner.adapters import adapter_notes
from jaxinfer.planner.advice import Suggestion
from jaxinfer.planner.expert_cache import cache_bytes
from jaxinfer.planner.layout import Layout
from jaxinfer.planner.memory import DeviceUsage
from jaxinfer.planner.pooling import pooling_notes
from jaxinfer.planner.prompt_cache import prompt_cache_notes, prompt_cache_warnings
from jaxinfer.planner.search import wanted_context
from jaxinfer.planner.speed import expected_hit_rate
from jaxinfer.planner.vision import vision_notes, vision_warnings
from jaxinfer.quant.encoding import PAGE_TOKENS
from jaxinfer.quant.small_floats import SMALL_FLOATS
from jaxinfer.units import format_bytes

_PLURALS = {"experts": "layers' experts", "mlp": "MLPs", "attention": "layers' attention weights"}


def warnings_for(layout: Layout) -> Iterator[str]:
    """What a user must see even if they never look at the plan."""
    problem, usage = layout.problem, layout.usage
    config, options = problem.model.config, problem.options
    yield from problem.hardware.notes
    yield from context_warnings(config, layout.max_model_len)
    if usage.fits and usage.disk_bytes:
        when = "whenever the expert cache lacks them" if layout.cached_parts else "for each token"
        yield (
            f"{format_bytes(usage.disk_bytes + usage.checkpoint_bytes)} of weights stay on disk "
            f"({_parts_in(layout, 'disk')}) and are read again {when}, which is very slow."
        )
    if options.kernels == "auto" and not problem.hardware.has_native_kernels:
        if problem.platform == "cpu":
            yield f"Using {problem.backend}."
        elif layout.slow_bytes:
            yield "This install has no native CPU kernels, so offloaded weights cross to the GPU for every token."
    if options.request_memory and problem.job:
        yield "--request-memory changes nothing here: only a server has a pool for requests."
    elif layout.request_bytes < (least_bytes := estimates.least_request_bytes(layout)):
        yield f"With --request-memory below {format_bytes(least_bytes)}, a request of the full context may be refused."
    yield from prompt_cache_warnings(layout)
    yield from vision_warnings(layout)
    if options.trust_remote_code:
        yield "--trust-remote-code changes nothing: no checkpoint's code is ever run."


def context_warnings(config: ModelConfig, context_tokens: int) -> Iterator[str]:
    if context_tokens > config.max_position_embeddings:
        yield (
            f"{context_tokens} tokens is past the model's own {config.max_position_embeddings}, so "
            f"RoPE is scaled by {config.context_extension}, which may cost quality."
        )


def notes_for(asked: EngineOptions, layout: Layout, suggestions: Sequence[Suggestion]) -> Iterator[str]:
    problem, usage = layout.problem, layout.usage
    checkpoint, host = problem.model.checkpoint, problem.hardware.host
    yield from checkpoint.notes
    yield from pooling_notes(layout)
    if any(tensor.encoding.codebook in SMALL_FLOATS for tensor in checkpoint.tensors.values()):
        yield "Activations stay in 16 bits or more: only the weights are FP8 or FP4, whatever the checkpoint asks for."
    if checkpoint.missing_weights:
        yield checkpoint.missing_weights
    elif checkpoint.download_bytes:
        yield f"{format_bytes(checkpoint.download_bytes)} of weights are yet to be downloaded."
    if problem.platform == "cuda" or asked.kernels == "pallas":
        yield f"Using {problem.backend}."
    if problem.platform == "cuda" and layout.shares_host_memory:
        yield "The GPU shares the host's memory, so one budget covers both, and offloading to the host frees nothing."
    yield from problem.hardware.host_notes
    if asked.quantization == "auto":
        yield f"-q auto chose {problem.options.quantization or 'to leave the weights as they are'}."
    if asked.host_memory and asked.host_memory > host.available_bytes and not asked.other_machine_flags:
        yield f"Only {format_bytes(host.available_bytes)} of RAM is available here, and loading keeps within that."
    if not usage.fits:
        return

    if layout.model.holds_mtp and not asked.speculative_config:
        yield """The checkpoint's MTP head is not loaded. --speculative-config '{"method": "mtp"}' guesses with it."""
    yield from _state_notes(layout)
    yield from prompt_cache_notes(layout)
    yield from _expert_notes(layout)
    yield from vision_notes(layout)
    yield from adapter_notes(layout)
    if usage.host.offloaded_bytes:
        yield f"{format_bytes(usage.host.offloaded_bytes)} of weights are on the host: {_parts_in(layout, 'host')}."
    if usage.checkpoint_bytes and not usage.disk_bytes:
        yield "The embedding stays on disk, from where a token reads only its own row."
    if usage.table_bytes:
        yield (
            f"{format_bytes(usage.table_bytes)} of lookup tables stay in the checkpoint's files, from where a token "
            "reads only its own rows."
        )
    if lighter := [_offload_effect(each) for each in suggestions if each.slow_bytes < layout.slow_bytes]:
        yield f"Offloaded weights cost speed: {'; '.join(lighter)}."
    if (tokens := layout.max_model_len) < (wanted_tokens := wanted_context(problem)):
        whose = "job's" if problem.job and problem.job.prompt_tokens else "model's"
        effects = (_context_effect(each, layout) for each in suggestions if each.max_model_len > tokens)
        yield "; ".join([f"Context is {tokens} of the {whose} {wanted_tokens} tokens", *effects]) + "."


def shortfall(layout: Layout) -> str:
    """What is needed and what there is, in the most frugal layout."""
    usage, tokens = layout.usage, layout.max_model_len
    host, fullest = usage.host, min(usage.devices, key=lambda device: device.spare_bytes)
    if fullest.spare_bytes < 0 and not layout.problem.has_one_budget:
        return (
            f"{device_label(fullest)} needs {format_bytes(fullest.total_bytes)} and has "
            f"{format_bytes(fullest.device.budget_bytes)}: {format_bytes(fullest.kv_cache_bytes)} of KV cache for "
            f"{tokens} tokens of context, {_with_state(fullest.state_bytes)}"
            f"{_with_weights(fullest.weights_bytes, 'the host')}."
        )
    if host.spare_bytes < 0:
        in_ram = [device for device in usage.devices if device.device.shares_host_memory]
        with_gpu = ", with its GPU," if any(device.device.gpu for device in in_ram) else ""
        cache_bytes = host.swap_bytes + sum(device.kv_cache_bytes for device in in_ram)
        weights_bytes = host.weights_bytes + sum(device.weights_bytes for device in in_ram)
        for_requests = f"{format_bytes(host.request_bytes)} for requests, " if host.request_bytes else ""
        return (
            f"The host{with_gpu} needs {format_bytes(host.total_bytes)} of RAM and has "
            f"{format_bytes(host.budget_bytes)}: "
            f"{format_bytes(host.overhead_bytes + host.template_bytes)} for Python and JAX, {for_requests}"
            f"{format_bytes(cache_bytes)} of KV cache and swap "
            f"for {tokens} tokens of context, {_with_state(sum(device.state_bytes for device in in_ram))}"
            f"{_with_weights(weights_bytes, 'disk')}."
        )
    return (
        f"{format_bytes(usage.disk_bytes)} of weights fit neither the devices nor the RAM, and the disk has "
        f"{format_bytes(usage.disk_budget_bytes)} free. JAXINFER_CACHE_DIR can name a folder on a larger disk."
    )


def device_label(usage: DeviceUsage) -> str:
    device = usage.device
    if device.gpu:
        return f"GPU {device.index} ({device.name})"
    return device.name if device.name == "CPU" else f"Virtual device {device.index}"


def _state_notes(layout: Layout) -> Iterator[str]:
    def nbytes(purpose: str) -> int:
        own = (each for each in layout.allocations if each.purpose == purpose and each.subject is not None)
        return layout.tensor_parallel_size * sum(each.nbytes // each.entries for each in own)

    if not (slot_bytes := nbytes("state")):
        return
    worth = f", as much as {slot_bytes * PAGE_TOKENS // nbytes('cache')} tokens of cache" if nbytes("cache") else ""
    swapped = f", and {layout.swap_snapshots} more in swap space" if layout.swap_snapshots else ""
    yield (
        f"Recurrent state takes {format_bytes(slot_bytes)} per sequence or snapshot{worth}. There is room for "
        f"{layout.max_num_seqs} running (--max-num-seqs) beside {layout.snapshots} snapshots{swapped}."
    )
    if not layout.snapshots and (not layout.problem.job or layout.problem.options.prompt_cache_disk):
        yield "With no room for a snapshot, every prompt is read from its start."


def _expert_notes(layout: Layout) -> Iterator[str]:
    if (hit_rate := expected_hit_rate(layout)) is not None:
        slots = min(layout.cached_parts.values())
        where = f"{slots.device} on the device" if slots.device else f"{slots.ram} in RAM"
        further = f", and {slots.ram} more in RAM" * bool(slots.device and slots.disk)
        size_bytes = cache_bytes(layout) or layout.usage.host.expert_cache_bytes
        yield (
            f"Of each layer's {slots.experts} experts, a cache of {format_bytes(size_bytes)} keeps the most used "
            f"{where}{further}. It is expected to hold {hit_rate:.0%} of those that a token picks (an estimate)."
        )


def _with_weights(weights_bytes: int, elsewhere: str) -> str:
    if weights_bytes:
        return f"{format_bytes(weights_bytes)} of weights, and room to work in"
    return f"and room to work in, even with every weight on {elsewhere}"


def _with_state(state_bytes: int) -> str:
    return f"{format_bytes(state_bytes)} of recurrent state, " if state_bytes else ""


def _offload_effect(suggestion: Suggestion) -> str:
    if suggestion.slow_bytes:
        return f"{suggestion} would offload {format_bytes(suggestion.offloaded_bytes)}"
    return f"{suggestion} would offload no layer"


def _context_effect(suggestion: Suggestion, layout: Layout) -> str:
    if suggestion.slow_bytes > layout.slow_bytes:
        return f"{suggestion} would fit by offloading {format_bytes(suggestion.offloaded_bytes)} of weights"
    if suggestion.flags[0] == "--max-model-len":
        return f"{suggestion} would fit too"
    return f"{suggestion} would give {suggestion.max_model_len}"


def _parts_in(layout: Layout, tier: str) -> str:
    placed = {at: part.kind for at, part in enumerate(layout.parts) if not part.repeated_by}
    totals, cached = Counter(placed.values()), layout.cached_parts
    counts = Counter(kind for at, kind in placed.items() if layout.placements[at].tier == tier and at not in cached)
    names = [
        f"{n} of {totals[kind]} {_PLURALS[kind]}" if kind in _PLURALS else f"the {kind}" for kind, n in counts.items()
    ]
    if tier == "host" and cached:
        names.append(f"{max(slots.ram for slots in cached.values())} experts of each layer")
    elif any(slots.disk for slots in cached.values()):
        names.append("the experts")
    return ", ".join(names)
