"""What the process holds besides the model's arrays.

The figures are fitted to measurements with an empty compilation cache, and `benchmarks/memory.py` checks them.
"""

from jaxinfer.planner.problem import Problem, Setup
from jaxinfer.units import GIB, KIB, MIB

# Python, JAX and the compiler's code.
_BASE_BYTES = 250 * MIB
_SERVER_BYTES = 30 * MIB
# The tokenizer, and the index that grammars search.
_BYTES_PER_VOCABULARY_ROW = KIB
# What compiling a bucket's programs leaves behind, and more if a pipeline, the host or a draft needs its own.
_BYTES_PER_BUCKET = 20 * MIB
_BYTES_PER_BUCKET_AND_GROUP = 5 * MIB
_BYTES_PER_CORE = 4 * MIB
_BYTES_PER_LOADING_THREAD = 20 * MIB
MOST_LOADING_THREADS = 8
# A token's log-probabilities, as the engine's objects and then as JSON.
_BYTES_PER_SCORED_TOKEN = 3 * KIB
_WAITING_CONTEXTS = 2
# A pool of millions of tokens, all of them echoed with log-probabilities at once, is not planned for.
_MOST_SCORED_TOKENS = 2**18
# Estimates, not measured: the driver, cuBLAS and NCCL as mapped into the process.
_CUDA_BYTES = GIB
_LARGEST_STAGED_BYTES = GIB
_BYTES_PER_GPU = 192 * MIB


def process_bytes(problem: Problem, setup: Setup) -> int:
    cores, step = problem.hardware.host.cores, setup.step
    total = _BASE_BYTES + _BYTES_PER_VOCABULARY_ROW * problem.model.config.vocab_size
    total += _BYTES_PER_CORE * cores + _BYTES_PER_LOADING_THREAD * min(cores, MOST_LOADING_THREADS)

    offloads = any(placement.tier != "device" for placement in setup.placements)
    further_groups = (len(setup.groups) > 1) + offloads + (2 if problem.draft else 0)
    total += _BYTES_PER_BUCKET * (len(step.token_buckets) + len(step.logit_buckets))
    total += _BYTES_PER_BUCKET_AND_GROUP * len(step.token_buckets) * further_groups

    if problem.job is None:
        scored_tokens = min(setup.pool_tokens + _WAITING_CONTEXTS * setup.context_tokens, _MOST_SCORED_TOKENS)
        total += _SERVER_BYTES + _BYTES_PER_SCORED_TOKEN * scored_tokens
    if problem.target.platform == "cuda":
        shards = setup.tensor_parallel_size
        # A tensor is whole on the host, and then in XLA's pinned staging pool, which doubles as it grows.
        in_transit_bytes = shards * max(part.weight_bytes for part in problem.parts(shards))
        in_transit_bytes += 2 * min(in_transit_bytes, _LARGEST_STAGED_BYTES)
        total += _CUDA_BYTES + _BYTES_PER_GPU * shards * len(setup.groups) + in_transit_bytes
    return total
