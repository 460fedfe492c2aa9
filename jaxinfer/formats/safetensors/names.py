"""Gives a file's arrays the canonical names, and drops those that a text model does not use."""

import re
from collections.abc import Iterable, Iterator

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.safetensors.header import FileArray

WRAPPER_PREFIXES = re.compile(r"(?:_orig_mod\.|module\.)*(?:language_model\.)?(?:model\.)?(?:language_model\.)?")
"""What `torch.compile`, data parallelism and the multimodal classes of transformers 4 and 5 put before a name."""
OTHER_MODALITIES = ("vision_tower.", "vision_model.", "visual.", "multi_modal_projector.", "audio_tower.")
DERIVED_BUFFERS = (".inv_freq", ".original_inv_freq", ".cos_cached", ".sin_cached", ".position_ids", ".masked_bias")
CACHE_SCALES = (
    *(".k_scale", ".v_scale", ".kv_scale", ".k_zero_point", ".v_zero_point"),
    *(".self_attn.q_scale", ".self_attn.q_zero_point", ".self_attn.prob_scale"),
)
"""For a cache and an attention that another engine would quantize with fixed scales."""
MIXTRAL_NAMES = {".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}
STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
MAX_TENSORS = 1 << 20


def canonical_name(name: str) -> str:
    prefix = WRAPPER_PREFIXES.match(name)
    assert prefix
    name = name[prefix.end() :]
    if ".block_sparse_moe." in name or ".experts." in name:
        for old, new in MIXTRAL_NAMES.items():
            name = name.replace(old, new)
    return name if name.startswith("lm_head.") else "model." + name


def by_canonical_name(arrays: Iterable[FileArray]) -> dict[str, FileArray]:
    named: dict[str, FileArray] = {}
    for array in arrays:
        name = canonical_name(array.name)
        if name.removeprefix("model.").startswith(OTHER_MODALITIES) or name.endswith(DERIVED_BUFFERS + CACHE_SCALES):
            continue
        for part_name, part in _unstack_experts(name, array):
            if named.setdefault(part_name, part) is not part:
                raise CheckpointError(f"The weights hold one tensor twice: {named[part_name]} and {part}.")
            if len(named) > MAX_TENSORS:
                raise CheckpointError(f"{array} brings the model over the limit of {MAX_TENSORS:,} tensors.")
    return named


def _unstack_experts(name: str, array: FileArray) -> Iterator[tuple[str, FileArray]]:
    """transformers 5 can save a layer's experts as `[experts, outputs, inputs]`, each gate above its up."""
    experts, _, projection = name.removesuffix(".weight").rpartition(".")
    if len(array.shape) != 3 or not array.size or not experts.endswith(".experts") or projection not in STACKED_EXPERTS:
        yield name, array
        return
    parts = STACKED_EXPERTS[projection]
    count, stacked_outputs, inputs = array.shape
    outputs, spare = divmod(stacked_outputs, len(parts))
    if spare:
        raise CheckpointError(f"{array} has the shape {list(array.shape)}, which is not that of a stack of experts.")
    rows = array.reshaped(count * stacked_outputs, inputs)
    for index in range(count * len(parts)):
        expert, part = divmod(index, len(parts))
        yield f"{experts}.{expert}.{parts[part]}.weight", rows.rows(index * outputs, (index + 1) * outputs)
