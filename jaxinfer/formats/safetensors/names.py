"""Gives a file's arrays the canonical names, and drops those that a text model does not use."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.formats.safetensors.header import FileArray

RENAMES = {
    # `torch.compile`, data parallelism and the multimodal classes of transformers 4 and 5 put these before a name.
    r"^(_orig_mod\.|module\.)*(language_model\.)?(model\.)?(language_model\.)?": "",
    r"^(?!lm_head\.)": "model.",
}
TOWER = r"(vision_tower|vision_model|vision_embedder|visual|multi_modal_projector|connector|embed_vision)\."
IGNORED = (
    rf"^(model\.)?({TOWER}|audio_tower\.)",
    # These buffers are derived from the config.
    r"\.(inv_freq|original_inv_freq|cos_cached|sin_cached|position_ids|masked_bias)$",
    # Another engine would quantize its cache and its attention with these fixed scales.
    r"\.(k_scale|v_scale|kv_scale|k_zero_point|v_zero_point|self_attn\.(q_scale|q_zero_point|prob_scale))$",
)
FUSED_EXPERTS = {
    ".experts.gate_up_proj": (".experts.{}.gate_proj.weight", ".experts.{}.up_proj.weight"),
    ".experts.down_proj": (".experts.{}.down_proj.weight",),
}
MAX_TENSORS = 1 << 20


def _unchanged(name: str, tensor: StoredTensor, config: Mapping[str, Any]) -> Mapping[str, StoredTensor]:
    return {name: tensor}


@dataclass(frozen=True)
class SafetensorsNames:
    """How an architecture's tensors are spelled in safetensors files."""

    renames: Mapping[str, str] = field(default_factory=lambda: RENAMES)
    """Regular expressions and their replacements, which are applied in order and give the canonical name."""
    ignored: tuple[str, ...] = IGNORED
    """Regular expressions for the canonical names of tensors that are never read."""
    fused_experts: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: FUSED_EXPERTS)
    """How the name of an array `[experts, outputs, inputs]` ends, and those of the matrices along its outputs."""
    take: Callable[[dict[str, FileArray]], Mapping[str, StoredTensor]] = lambda arrays: {}
    """Removes the arrays that are not quantized and not laid out `[outputs, inputs]`, and describes what they hold."""
    restore: Callable[[str, StoredTensor, Mapping[str, Any]], Mapping[str, StoredTensor]] = _unchanged
    """Given a renamed tensor in any encoding and the config, the canonical tensors that it holds."""
    known_to_mlx: bool = True
    """False where mlx-lm has no such model, so that nothing says what an MLX copy's tensors mean."""
    mlx_norms_plus_one: tuple[str, ...] = ()
    """How the names end of the norms to which mlx-lm adds one."""

    def canonical_name(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name


def by_canonical_name(arrays: Iterable[FileArray], names: SafetensorsNames) -> dict[str, FileArray]:
    named: dict[str, FileArray] = {}
    ignored = [re.compile(pattern) for pattern in names.ignored]
    for array in arrays:
        name = names.canonical_name(array.name)
        if any(pattern.search(name) for pattern in ignored):
            continue
        for part_name, part in _unstack_experts(name, array, names.fused_experts):
            if named.setdefault(part_name, part) is not part:
                raise CheckpointError(f"The weights hold one tensor twice: {named[part_name]} and {part}.")
            if len(named) > MAX_TENSORS:
                raise CheckpointError(f"{array} brings the model over the limit of {MAX_TENSORS:,} tensors.")
    return named


def _unstack_experts(
    name: str, array: FileArray, fused_experts: Mapping[str, tuple[str, ...]]
) -> Iterator[tuple[str, FileArray]]:
    module = name.removesuffix(".weight")
    ending = next(filter(module.endswith, fused_experts), None) if len(array.shape) == 3 and array.size else None
    if ending is None:
        yield name, array
        return
    scope, parts = module.removesuffix(ending), fused_experts[ending]
    count, stacked_outputs, inputs = array.shape
    outputs, spare = divmod(stacked_outputs, len(parts))
    if spare:
        raise CheckpointError(f"{array} has the shape {list(array.shape)}, which is not that of a stack of experts.")
    rows = array.reshaped(count * stacked_outputs, inputs)
    for index in range(count * len(parts)):
        expert, part = divmod(index, len(parts))
        yield scope + parts[part].format(expert), rows.rows(index * outputs, (index + 1) * outputs)
