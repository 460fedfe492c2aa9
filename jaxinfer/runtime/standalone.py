"""Loads a model as a Flax module, for use without the engine."""

import logging
import os
from dataclasses import replace
from functools import cache
from typing import Any

import jax
from jax.sharding import Mesh

from jaxinfer.errors import DoesNotFitError, UsageError
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.layers import bind
from jaxinfer.ops.sharded import Ops
from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import prepare
from jaxinfer.planner.notes import context_warnings
from jaxinfer.planner.problem import Job
from jaxinfer.runtime.devices import MODEL_AXIS, DeviceGroup, Devices
from jaxinfer.runtime.jax_setup import configure_jax, start_devices
from jaxinfer.runtime.weights.reader import fetch_checkpoint, reading_weights

logger = logging.getLogger(__name__)

_ENGINE_ONLY = (
    "pipeline_parallel_size",
    "cpu_offload_gb",
    "swap_space",
    "nnodes",
    "speculative_config",
    "kv_cache_dtype",
    "max_num_seqs",
    "max_num_batched_tokens",
    "pooling",
    *("enable_lora", "lora_modules", "mmproj", "limit_mm_per_prompt", "image_max_tokens", "allowed_media_domains"),
)


def load_model(model: str | os.PathLike[str], mesh: Mesh | None = None, **options: Any) -> Decoder:
    """The Flax module with its weights on the devices. Called on token ids, it gives logits.

    Weights are divided along the axis of `mesh` that is named "model", or else its last, and copied along the rest.
    """
    parsed = EngineOptions.parse(**options)
    for name in _ENGINE_ONLY:
        if getattr(parsed, name) != getattr(EngineOptions(), name):
            raise UsageError(f"load_model does not take {name}, which is for the engine. Use LLM.")
    if mesh is not None:
        mesh = Mesh(mesh.devices, mesh.axis_names)  # With automatic axes, whatever the caller's were.
        axis = MODEL_AXIS if MODEL_AXIS in mesh.axis_names else mesh.axis_names[-1]
        if parsed.tensor_parallel_size not in (None, mesh.shape[axis]):
            raise UsageError(
                f"tensor_parallel_size is {parsed.tensor_parallel_size}, "
                f"and the mesh's axis {axis!r} has {mesh.shape[axis]} devices."
            )
        platform = "cpu" if mesh.devices.flat[0].platform == "cpu" else "cuda"
        parsed = parsed.updated(tensor_parallel_size=mesh.shape[axis], device=platform)

    # The module keeps no cache, so the plan is for its weights alone.
    alone = replace(parsed, pipeline_parallel_size=1, cpu_offload_gb=0, swap_space=0, max_model_len=None, pooling="off")
    description, plan = prepare(model, alone, Job(prompt_tokens=(1,)))
    if any(placement.tier != "device" for placement in plan.layout.placements):
        raise DoesNotFitError(
            f"The weights of {description.checkpoint.name} do not fit in memory. "
            "Quantize them, or use LLM, which can offload."
        )
    context_tokens = parsed.max_model_len or description.config.max_position_embeddings
    for warning in context_warnings(description.config, context_tokens):
        logger.warning(warning)
    configure_jax(plan.layout)
    devices = Devices.on(start_devices(plan.layout) if mesh is None else [mesh.local_devices], plan.layout)
    group = devices.checked(explicit=parsed.kernels == "pallas").groups[0]
    if mesh is not None:
        group = DeviceGroup(Ops(group.ops.kernels, mesh, axis))

    fetch_checkpoint(description)
    abstract = description.build(context_tokens)
    with reading_weights(description, group, parsed) as reader:
        decoder = jax.tree.map(cache(lambda weight: reader.place(weight, group)), abstract)
    bind(decoder, group.ops)
    decoder.dtype = plan.layout.activation_type
    decoder.table_readers = description.open_tables()
    return decoder
