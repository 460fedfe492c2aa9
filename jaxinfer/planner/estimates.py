"""What shapes alone do not tell: a step's temporaries, and the process's own memory.

Tests compare the temporaries with what the compiler reports. The figures for the process are fitted to measurements
with an empty compilation cache, and `benchmarks/memory.py` checks them.
"""

from functools import partial
from typing import TYPE_CHECKING

from jaxinfer.ops.contract import BackendName
from jaxinfer.ops.workspace import Need, matmul_workspace_bytes
from jaxinfer.quant.encoding import ceil_div
from jaxinfer.units import FLOAT32_BYTES, GIB, KIB, MIB

if TYPE_CHECKING:
    from jaxinfer.planner.layout import Layout

_INDEX_BYTES = 4
_STEPS_IN_FLIGHT = 2
# The residual on its way in and out, its norm, and a block's update.
_HIDDEN_COPIES = 4
# With an expert cache, the experts' input in float32, a sum from each tier, and the block's input once more.
_CACHED_HIDDEN_COPIES = 6
# The logits themselves, and the sampler's temporaries.
_LOGIT_COPIES = 5

# Python, JAX and the compiler's code.
_BASE_BYTES = 250 * MIB
_SERVER_BYTES = 30 * MIB
# Loading and compiling have freed at least this much when a server opens its port, and requests use it again.
_FREED_AFTER_START_BYTES = 44 * MIB
_IDLE_CUDA_PLUGIN_BYTES = 76 * MIB
# The tokenizer, and the index that grammars search.
_BYTES_PER_VOCABULARY_ROW = KIB
# What compiling a bucket's programs leaves behind, and more if a pipeline, the host or a draft needs its own.
_BYTES_PER_BUCKET = 20 * MIB
_BYTES_PER_BUCKET_AND_GROUP = 5 * MIB
_BYTES_PER_CORE = 4 * MIB
_BYTES_PER_LOADING_THREAD = 20 * MIB
MOST_LOADING_THREADS = 8
TEMPLATE_WORKER_BYTES = 24 * MIB
MOST_TEMPLATE_WORKERS = 3
# The least pool for requests takes one of full context, and the ample one also scores it with 20 log-probabilities.
_LEAST_REQUEST_BYTES = 20 * MIB
_LEAST_REQUEST_BYTES_PER_TOKEN = 3 * KIB
_AMPLE_REQUEST_BYTES = 64 * MIB
_AMPLE_REQUEST_BYTES_PER_TOKEN = 26 * KIB
_AMPLE_REQUEST_BYTES_PER_SEQUENCE = MIB
# Enough for a request that embeds as many texts as one may have.
_AMPLE_REQUEST_BYTES_PER_DIMENSION = 128 * KIB
_MOST_REQUEST_BYTES = GIB
# The least pool decodes a screenshot of 4 megapixels, and the ample one a photo of 24, beside a body full of others.
_LEAST_IMAGE_BYTES, _AMPLE_IMAGE_BYTES = 160 * MIB, 640 * MIB
# Estimates, not measured: the driver, cuBLAS and NCCL as mapped into the process.
_CUDA_BYTES = GIB
_LARGEST_STAGED_BYTES = GIB
_BYTES_PER_GPU = 192 * MIB


def blocks_bytes(layout: "Layout", *, on_host: bool = False) -> int:
    """What one device needs to run the blocks of the largest step that it is given, one after another."""
    if on_host:
        tokens = layout.host_compute_tokens
        parts = [part for index, part in enumerate(layout.parts) if layout.runs_on(index, tokens) == "host"]
    else:
        tokens, parts = layout.token_buckets[-1], [part for each in layout.with_draft for part in each.parts]
    sorts = {
        (each.widest_input, each.widest_output, each.needs) for each in parts if each.kind not in ("embedding", "head")
    }
    if not sorts or not tokens:
        return 0
    backend, platform = _kernels(layout, on_host)
    value_bytes = FLOAT32_BYTES if platform == "cpu" or layout.activation_type == "float32" else FLOAT32_BYTES // 2
    hidden, sequences = layout.model.config.hidden_size, min(tokens, layout.max_num_seqs)

    def block_bytes(inputs: int, outputs: int, needs: tuple[Need, ...]) -> int:
        matmul = partial(matmul_workspace_bytes, backend, platform=platform, rows=tokens)
        own_bytes = sum(need.workspace_bytes(backend, platform, tokens, sequences) for need in needs)
        own_bytes = max(own_bytes, matmul(inputs=hidden, outputs=outputs), matmul(inputs=inputs, outputs=hidden))
        return value_bytes * tokens * (inputs + outputs) + own_bytes

    copies = _HIDDEN_COPIES + _CACHED_HIDDEN_COPIES * bool(layout.device_experts)
    copies += platform == "cpu"  # XLA leaves gaps between the buffers of a stage's blocks there.
    hidden_bytes = copies * value_bytes * tokens * layout.model.decoder.embedding.hidden_width
    batches_bytes = (
        _STEPS_IN_FLIGHT * _INDEX_BYTES * max(each.batch_format.length(tokens) for each in layout.with_draft)
    )
    return max(block_bytes(*sort) for sort in sorts) + hidden_bytes + batches_bytes


def logits_bytes(layout: "Layout", *, on_host: bool = False) -> int:
    """What one device needs for the head and the sampler."""
    backend, platform = _kernels(layout, on_host)
    config, rows = layout.model.config, layout.logit_buckets[-1]
    width = config.vocab_size if layout.draws else config.hidden_size
    outputs = ceil_div(width, layout.tensor_parallel_size) if layout.draws else width
    own_bytes = matmul_workspace_bytes(
        backend, platform=platform, rows=rows, inputs=config.hidden_size, outputs=outputs
    )
    return _LOGIT_COPIES * FLOAT32_BYTES * rows * width + own_bytes


def process_bytes(layout: "Layout") -> int:
    """What the process holds besides the model's arrays and the pool for requests."""
    problem = layout.problem
    cores = problem.hardware.host.cores
    total = _BASE_BYTES + _BYTES_PER_VOCABULARY_ROW * problem.model.config.vocab_size
    total += _BYTES_PER_CORE * cores + _BYTES_PER_LOADING_THREAD * min(cores, MOST_LOADING_THREADS)

    offloads = any(placement.tier != "device" for placement in layout.placements)
    further_groups = (len(layout.groups) > 1) + offloads + (2 if layout.draft else 0)
    total += _BYTES_PER_BUCKET * (len(layout.token_buckets) + len(layout.logit_buckets))
    total += _BYTES_PER_BUCKET_AND_GROUP * len(layout.token_buckets) * further_groups

    if layout.tower:
        total += _BYTES_PER_BUCKET * (1 + len(layout.tower.token_buckets))
        total += _LEAST_IMAGE_BYTES * (problem.job is not None)
    if problem.job is None:
        total += _SERVER_BYTES - min(_FREED_AFTER_START_BYTES, layout.request_bytes + TEMPLATE_WORKER_BYTES)
    if problem.platform == "cpu" and problem.hardware.has_cuda_plugin:
        total += _IDLE_CUDA_PLUGIN_BYTES
    if problem.platform == "cuda":
        shards = layout.tensor_parallel_size
        # A tensor is whole on the host, and then in XLA's pinned staging pool, which doubles as it grows.
        in_transit_bytes = shards * max(part.weight_bytes for part in layout.parts)
        in_transit_bytes += 2 * min(in_transit_bytes, _LARGEST_STAGED_BYTES)
        total += _CUDA_BYTES + _BYTES_PER_GPU * shards * len(layout.groups) + in_transit_bytes
    return total


def least_request_bytes(layout: "Layout") -> int:
    images_bytes = _LEAST_IMAGE_BYTES if layout.tower else 0
    return _LEAST_REQUEST_BYTES + _LEAST_REQUEST_BYTES_PER_TOKEN * layout.max_model_len + images_bytes


def ample_request_bytes(layout: "Layout") -> int:
    size = _AMPLE_REQUEST_BYTES + _AMPLE_REQUEST_BYTES_PER_TOKEN * layout.max_model_len
    size += _AMPLE_REQUEST_BYTES_PER_SEQUENCE * layout.max_num_seqs
    size += 0 if layout.draws else _AMPLE_REQUEST_BYTES_PER_DIMENSION * layout.model.config.hidden_size
    size += _AMPLE_IMAGE_BYTES if layout.tower else 0
    return max(least_request_bytes(layout), min(size, _MOST_REQUEST_BYTES))


def _kernels(layout: "Layout", on_host: bool) -> tuple[BackendName, str]:
    return (layout.problem.host_kernels, "cpu") if on_host else (layout.kernels, layout.platform)
