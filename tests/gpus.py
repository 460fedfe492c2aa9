"""GPUs that can be compiled for but not run on. They need JAX's CUDA plugin, and neither a driver nor a card."""

from functools import cache
from importlib.util import find_spec

import jax
import pytest
from jax.experimental import topologies

SHARED_KIB = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (12, 0): 99, (12, 1): 99}

needs_cuda_plugin = pytest.mark.skipif(
    not (find_spec("jax_cuda12_plugin") or find_spec("jax_cuda13_plugin")),
    reason="compiling for a GPU needs jax-cuda12-plugin and nvidia-cuda-nvcc-cu12",
)


@cache
def absent_gpus(capability, count=1):
    major, minor = capability
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"  # Triton uses instructions of sm_90a and sm_120a.
    # Pallas refuses a name that does not start with NVIDIA, and trusts a name that it knows over the capability.
    # Only the capability and the shared memory follow the argument; the other numbers are an RTX 3090's.
    target = f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA sm_{major}{minor}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
            shared_memory_per_block: {48 * 1024}
            shared_memory_per_block_optin: {SHARED_KIB[capability] * 1024}
            shared_memory_per_core: {(SHARED_KIB[capability] + 1) * 1024}
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
            registers_per_block_limit: 65536 registers_per_core_limit: 65536
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            core_count: 82 fpus_per_core: 128 clock_rate_ghz: 1.7 l2_cache_size: {6 * 2**20}
            device_memory_size: {24 * 2**30} memory_bandwidth: {936 * 10**9}
        }}"""
    jax.devices()  # Loads the plugins.
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}").devices


def compile_for(capability, function, *arguments, donate=(), **compiler_options):
    """Compiles `function` for one GPU. Only the shapes and types of the arguments matter."""
    [gpu] = absent_gpus(capability)
    sharding = jax.NamedSharding(jax.sharding.Mesh([gpu], ("gpu",)), jax.P())
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), arguments)
    with jax.default_device(gpu):  # Pallas reads the architecture from the default device.
        return jax.jit(function, donate_argnums=donate).lower(*shapes).compile(compiler_options)
