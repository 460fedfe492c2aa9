"""Gemma 4's tower, and the few matrices that its unified model has instead. An image fills a budget of tokens."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.formats.computed import computed_tensor
from jaxinfer.images.tiles import Cut, ImageFormat, Size, View
from jaxinfer.models.feed_forward import ACTIVATIONS
from jaxinfer.models.layers import Contract, Expand, LayerNorm, Norm, norm_scale, parameter, unit_rms
from jaxinfer.models.vision.siglip import KERNEL
from jaxinfer.models.vision.tower import (
    CHANNELS,
    Patches,
    PositionTable,
    Tensors,
    Tower,
    TowerBlock,
    TowerConfig,
    TowerFamily,
    axial_rotations,
    flat_kernel,
)
from jaxinfer.models.weights import Axis, Vector, matrix

_BICUBIC = 3
_POSITIONS = "v.position_embd.weight"
_TORCH_NORM_EPSILON = 1e-5


def _small(name: str, width: int = 1) -> "nnx.Param":
    return parameter(Vector(name, Axis("whole", width), role="bias"))


class _Clipped(nnx.Module):
    """A projection whose input and result the smaller models keep within learned bounds."""

    def __init__(self, config: TowerConfig, scope: str, outputs: Axis, inputs: Axis) -> None:
        weight = matrix(scope, outputs, inputs)
        self.projection = Expand([weight]) if inputs.name == "hidden" else Contract(weight)
        is_clipped = f"{scope}.input_min" in config.tensors or config.vision.switch("use_clipped_linears")
        names = ("input_min", "input_max", "output_min", "output_max") if is_clipped else ()
        self.bounds = nnx.List([_small(f"{scope}.{name}") for name in names])

    def __call__(self, x: Float[Array, "patches inputs"], live: Array) -> Float[Array, "patches outputs"]:
        bounds = [each.get_value().astype(x.dtype) for each in self.bounds]
        y = self.projection(jnp.clip(x, *bounds[:2]), live)
        return jnp.clip(y[0] if isinstance(y, list) else y, *bounds[2:])


class _Positions(nnx.Module):
    """A table for columns, and one for rows. Only as much of each is loaded as the longest image reaches."""

    def __init__(self, config: TowerConfig, length_field: str, reach: int) -> None:
        table = config.tensors.get(_POSITIONS)
        length = table.shape[1] if table and len(table.shape) == 3 else config.vision.count(length_field)
        shape = 2, length, config.hidden.size
        self.columns, self.rows = (PositionTable(shape, min(reach, length), first) for first in (0, length))

    def __call__(self, patches: Patches) -> Float[Array, "patches width"]:
        return self.rows(patches.places[:, 0]) + self.columns(patches.places[:, 1])


class _Stem(TowerBlock):
    def __init__(self, config: TowerConfig, reach: int) -> None:
        self.scaling, self.head_size = config.pixel_scaling(0, 1), config.heads.size
        self.base = config.vision.section("rope_parameters").number("rope_theta", 100)
        self.projection = Expand([matrix("v.patch_embd", config.hidden, config.patch)])
        self.positions = _Positions(config, "position_embedding_size", reach)

    def __call__(self, patches: Patches, dtype: str) -> Patches:
        [x] = self.projection((2 * self.scaling(patches.values) - 1).astype(dtype), patches.live, jnp.float32)
        rotations = axial_rotations(patches.places[:, ::-1], self.head_size, self.base)
        return patches._replace(values=(x + self.positions(patches)).astype(dtype), rotations=rotations)


class _Layer(TowerBlock):
    def __init__(self, config: TowerConfig, scope: str) -> None:
        heads, hidden, inner = config.heads, config.hidden, config.inner
        self.head_size, self.epsilon = heads.size, config.epsilon
        self.activation = config.vision.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")

        def norms(width: int, *names: str) -> nnx.List:
            return nnx.List([Norm(norm_scale(f"{scope}.{name}", width), config.epsilon) for name in names])

        def projections(**axes: tuple[Axis, Axis]) -> nnx.List:
            return nnx.List([_Clipped(config, f"{scope}.{name}", *own) for name, own in axes.items()])

        self.norms = norms(hidden.size, "ln1", "attn_post_norm", "ln2", "ffn_post_norm")
        self.head_norms = norms(heads.size, "attn_q_norm", "attn_k_norm")
        queries, keys = (heads.queries(), hidden), (heads.keys(), hidden)
        self.attention = projections(attn_q=queries, attn_k=keys, attn_v=keys, attn_out=queries[::-1])
        self.mlp = projections(ffn_gate=(inner, hidden), ffn_up=(inner, hidden), ffn_down=(hidden, inner))

    def __call__(self, patches: Patches, dtype: str) -> Patches:
        x, live = patches.values, patches.live
        (*qkv, output), (gate, up, down), normed = self.attention, self.mlp, self.norms[0](x)
        *turned, values = (each(normed, live).reshape(len(x), -1, self.head_size) for each in qkv)
        turned = [_paired_by_halves(norm(each)) for norm, each in zip(self.head_norms, turned, strict=True)]
        attended = self.attend(patches, [*turned, unit_rms(values, self.epsilon).astype(dtype)], 1.0)
        x += self.norms[1](output(attended, live))
        normed = self.norms[2](x)
        gated = ACTIVATIONS[self.activation](gate(normed, live).astype(jnp.float32)) * up(normed, live)
        return patches._replace(values=x + self.norms[3](down(gated.astype(dtype), live)))


def _paired_by_halves(x: Float[Array, "patches heads size"]) -> Float[Array, "patches heads size"]:
    """Each half of a head has its pairs within itself. Queries and keys move alike, so no score changes."""
    return x.reshape(*x.shape[:2], 2, 2, -1).swapaxes(2, 3).reshape(x.shape)


class _Projector(TowerBlock):
    def __init__(self, config: TowerConfig, merge: int) -> None:
        is_standardized = "v.std_bias" in config.tensors or config.vision.switch("standardize")
        names = ("v.std_bias", "v.std_scale") if is_standardized else ()
        self.standard = nnx.List([_small(name, config.hidden.size) for name in names])
        self.merged, self.epsilon = merge**2, config.epsilon
        self.projection = Expand([matrix("mm.input_projection", config.output, config.hidden)])

    def __call__(self, patches: Patches, dtype: str) -> Patches:
        width = patches.values.shape[1]
        x = patches.values.reshape(-1, self.merged, width).mean(axis=1, dtype=jnp.float32) * width**0.5
        if len(self.standard):
            x = (x - self.standard[0].get_value()) * self.standard[1].get_value()
        normed = unit_rms(x, self.epsilon).astype(dtype)
        return patches._replace(values=self.projection(normed, patches.live // self.merged, jnp.float32)[0])


class _Embedder(TowerBlock):
    """All that the unified model has. Its patches are whole tokens."""

    def __init__(self, config: TowerConfig, side: int, reach: int) -> None:
        patch, self.scaling = Axis("whole", CHANNELS * side**2), config.pixel_scaling(0, 1)
        widths = enumerate((patch.size, config.hidden.size, config.hidden.size), 1)
        self.norms = nnx.List([LayerNorm(f"v.patch_norm.{n}", width, _TORCH_NORM_EPSILON) for n, width in widths])
        self.dense = Expand([matrix("v.patch_embd", config.hidden, patch)], bias=True)
        self.positions, self.epsilon = _Positions(config, "mm_posemb_size", reach), config.epsilon
        self.projection = Expand([matrix("mm.input_projection", config.output, config.hidden)])

    def __call__(self, patches: Patches, dtype: str) -> Patches:
        [x] = self.dense(self.norms[0](self.scaling(patches.values)).astype(dtype), patches.live, jnp.float32)
        x = unit_rms(self.norms[2](self.norms[1](x) + self.positions(patches)), self.epsilon)
        return patches._replace(values=self.projection(x.astype(dtype), patches.live, jnp.float32)[0])


def _format(config: TowerConfig, side: int) -> ImageFormat:
    tokens, text = config.most_tokens or config.processor.count("max_soft_tokens", 280), config.text.fields
    return ImageFormat(
        partial(_cut, side, tokens),
        side,
        tokens,
        config.resample(_BICUBIC),
        "<|image|>",
        "<|image|>",
        blank_id=text.count("pad_token_id", 0, least=0, most=config.text.vocab_size - 1),
        is_seen_whole=text.values.get("use_bidirectional_attention") == "vision",
    )


def _cut(side: int, tokens: int, size: Size) -> Cut:
    factor = math.sqrt(tokens * side**2 / (size.width * size.height))
    counts = [math.floor(factor * length / side) for length in size]
    if not all(counts):
        long = min(max(size) // min(size), tokens)
        counts = [long, 1] if size.width > size.height else [1, long]
    resized = Size(counts[0] * side, counts[1] * side)
    return Cut((resized,), ("<|image>", View(resized), "<image|>"))


def _build(config: TowerConfig) -> Tower:
    merge = config.vision.count("merge_size", most=16)
    form = _format(config, merge * config.patch_side)
    layers = [_Layer(config, scope) for scope in config.layer_scopes]
    blocks = [_Stem(config, form.most_tokens * merge), *layers, _Projector(config, merge)]
    return Tower(blocks, form, merge, config.heads)


def _build_unified(config: TowerConfig) -> Tower:
    side = config.vision.count("merge_size", most=16) * config.patch_side
    form = _format(config, side)
    return Tower([_Embedder(config, side, form.most_tokens)], form, 1)


def _restore(tensors: Tensors, is_gguf: bool) -> Tensors:
    return {KERNEL: flat_kernel(tensors[KERNEL])} if KERNEL in tensors else {}


def _restore_unified(tensors: Tensors, is_gguf: bool) -> Tensors:
    """The converter puts a patch's channels first, and the two tables of positions one after the other."""

    def channels_last(tensor: StoredTensor) -> StoredTensor:
        def values() -> np.ndarray:
            return tensor.read_values().reshape(*tensor.shape[:-1], CHANNELS, -1).swapaxes(-1, -2)

        return computed_tensor(tensor.shape, tensor.file, values)

    if is_gguf:
        names = (KERNEL, "v.patch_norm.1.weight", "v.patch_norm.1.bias")
        return {name: channels_last(tensors[name]) for name in names if name in tensors}
    if (table := tensors.get(_POSITIONS)) is None or len(table.shape) != 3:
        return {}
    shape = table.shape[1], table.shape[0], table.shape[2]
    return {_POSITIONS: computed_tensor(shape, table.file, lambda: table.read_values().swapaxes(0, 1))}


_PROJECTION = {r"^embed_vision\.(multimodal_embedder\.)?embedding_projection": "mm.input_projection"}
_SYNONYMS = {"pooling_kernel_size": "merge_size", "mm_embed_dim": "hidden_size"}

GEMMA4_TOWER = TowerFamily(
    _build,
    "gemma4v",
    {
        **_PROJECTION,
        r"^vision_tower\.": "v.",
        r"patch_embedder\.input_proj": "patch_embd",
        r"patch_embedder\.position_embedding_table": "position_embd.weight",
        r"encoder\.layers": "blk",
        r"\.linear\.": ".",
        r"self_attn\.o_proj": "attn_out",
        r"self_attn\.([qkv])_proj": r"attn_\1",
        r"self_attn\.([qk])_norm": r"attn_\1_norm",
        r"mlp\.(gate|up|down)_proj": r"ffn_\1",
        r"input_layernorm": "ln1",
        r"post_attention_layernorm": "attn_post_norm",
        r"pre_feedforward_layernorm": "ln2",
        r"post_feedforward_layernorm": "ffn_post_norm",
    },
    {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "patch_size": 16,
        "merge_size": 3,
        "position_embedding_size": 10240,
    },
    _SYNONYMS,
    _restore,
)
GEMMA4_EMBEDDER = TowerFamily(
    _build_unified,
    "gemma4uv",
    {
        **_PROJECTION,
        r"^(vision_embedder|embed_vision)\.": "v.",
        r"patch_dense": "patch_embd",
        r"patch_ln(\d)": r"patch_norm.\1",
        r"pos_norm": "patch_norm.3",
        r"pos_embedding": "position_embd.weight",
    },
    {"hidden_size": 3840, "patch_size": 16, "merge_size": 3, "mm_posemb_size": 1120},
    _SYNONYMS,
    _restore_unified,
)
