"""The tower of Qwen3.5 to 3.8. An image keeps its shape and, within bounds, its size."""

import math
from functools import partial

import jax.numpy as jnp

from jaxinfer.images.tiles import Cut, ImageFormat, Size, View
from jaxinfer.models.feed_forward import UngatedMLP
from jaxinfer.models.layers import Expand, LayerNorm
from jaxinfer.models.vision.siglip import KERNEL, Layer
from jaxinfer.models.vision.tower import (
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
from jaxinfer.models.weights import Axis, fused_matrices, matrix

_BICUBIC = 3
# The published processors' bounds, which an mmproj does not carry.
_LEAST_PIXELS, _MOST_PIXELS = 2**16, 2**24
# Enough for a 1920 x 1080 screenshot. The published bound would take gigabytes of workspace.
_USUAL_MOST_TOKENS = 2048


class _Stem(TowerBlock):
    """The learned grid of positions is stretched over the image, corner to corner."""

    def __init__(self, config: TowerConfig) -> None:
        table = config.tensors.get("v.position_embd.weight")
        rows = table.shape[0] if table else config.vision.count("num_position_embeddings")
        self.scaling, self.side, self.head_size = config.pixel_scaling(), math.isqrt(rows), config.heads.size
        self.base = config.vision.section("rope_parameters").number("rope_theta", 10_000)
        self.projection = Expand([matrix("v.patch_embd", config.hidden, config.patch)], bias=True)
        self.positions = PositionTable((rows, config.hidden.size), rows)

    def __call__(self, patches: Patches, dtype: str) -> Patches:
        [x] = self.projection(self.scaling(patches.values).astype(dtype), patches.live, jnp.float32)
        exact = patches.places * (self.side - 1) / jnp.maximum(patches.grid - 1, 1)
        for corner in ((0, 0), (0, 1), (1, 0), (1, 1)):
            near = jnp.floor(exact) + jnp.array(corner)
            row, column = jnp.minimum(near, self.side - 1).astype(jnp.int32).T
            x += (1 - jnp.abs(exact - near)).prod(axis=1, keepdims=True) * self.positions(row * self.side + column)
        rotations = axial_rotations(patches.places, self.head_size, self.base)
        return patches._replace(values=x.astype(dtype), rotations=rotations)


class _Merger(TowerBlock):
    def __init__(self, config: TowerConfig, merge: int) -> None:
        self.merged, width = merge**2, config.hidden.size * merge**2
        self.norm, inner = LayerNorm("v.post_ln", config.hidden.size, config.epsilon), Axis("inner", width)
        up, down = matrix("mm.0", inner, Axis("hidden", width)), matrix("mm.2", config.output, inner)
        self.mlp = UngatedMLP(up, down, "gelu", bias=True)

    def __call__(self, patches: Patches, dtype: str) -> Patches:
        x = self.norm(patches.values).reshape(len(patches.values) // self.merged, -1)
        return patches._replace(values=self.mlp(x, patches.live // self.merged).astype(jnp.float32))


def _build(config: TowerConfig) -> Tower:
    config.vision.refuse("deepstack_visual_indexes")
    if any("deepstack" in name for name in config.tensors):
        config.vision.reject("deepstack_visual_indexes", "empty")
    merge, processor, heads = config.vision.count("merge_size", most=16), config.processor, config.heads
    side = merge * config.patch_side
    least = processor.count("min_pixels", processor.section("size").count("shortest_edge", _LEAST_PIXELS))
    own_most = processor.count("max_pixels", processor.section("size").count("longest_edge", _MOST_PIXELS))
    most = config.most_tokens * side**2 if config.most_tokens else min(own_most, _USUAL_MOST_TOKENS * side**2)
    form = ImageFormat(
        partial(_cut, side, min(least, most), max(most, side**2)),
        side,
        max(most // side**2, 1),
        config.resample(_BICUBIC),
        "<|vision_start|><|image_pad|><|vision_end|>",
        "<|image_pad|>",
        has_grid_positions=True,
    )
    axes = [heads.queries(), heads.keys(), heads.keys()]
    layers = [
        Layer(config, scope, fused_matrices(f"{scope}.attn_qkv", axes, config.hidden)) for scope in config.layer_scopes
    ]
    blocks = [_Stem(config), *layers, _Merger(config, merge)]
    return Tower(blocks, form, merge, heads, has_one_size=False, own_most_tokens=own_most // side**2)


def _cut(side: int, least_pixels: int, most_pixels: int, size: Size) -> Cut:
    counts, area = [round(length / side) for length in size], size.width * size.height
    if math.prod(counts) * side**2 > most_pixels:
        counts = [math.floor(length / math.sqrt(area / most_pixels) / side) for length in size]
    elif math.prod(counts) * side**2 < least_pixels:
        counts = [math.ceil(length * math.sqrt(least_pixels / area) / side) for length in size]
    # Rounding up, or a very narrow image, may have passed the bound.
    short = max(1, min(*counts, math.isqrt(most_pixels // side**2)))
    long = max(1, min(max(counts), most_pixels // side**2 // short))
    resized = Size(long * side, short * side) if counts[0] >= counts[1] else Size(short * side, long * side)
    return Cut((resized,), ("<|vision_start|>", View(resized), "<|vision_end|>"))


def _restore(tensors: Tensors, is_gguf: bool) -> Tensors:
    """An mmproj has a tensor for each frame."""
    frames = [tensors[name] for name in (KERNEL, f"{KERNEL}.1") if name in tensors]
    return {KERNEL: flat_kernel(*frames)} if len({frame.shape for frame in frames}) == 1 else {}


QWEN_TOWER = TowerFamily(
    _build,
    "qwen3vl_merger",
    {
        r"^vision_tower\.": "visual.",  # As MLX has it.
        r"^visual\.merger\.linear_fc1": "mm.0",
        r"^visual\.merger\.linear_fc2": "mm.2",
        r"^visual\.merger\.norm": "v.post_ln",
        r"^visual\.patch_embed\.proj": "v.patch_embd",
        r"^visual\.pos_embed": "v.position_embd",
        r"^visual\.blocks": "v.blk",
        r"\.norm(\d)": r".ln\1",
        r"attn\.qkv": "attn_qkv",
        r"attn\.proj": "attn_out",
        r"mlp\.linear_fc1": "ffn_up",
        r"mlp\.linear_fc2": "ffn_down",
    },
    {
        "num_hidden_layers": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_attention_heads": 16,
        "patch_size": 16,
        "merge_size": 2,
        "num_position_embeddings": 2304,
    },
    {"depth": "num_hidden_layers", "num_heads": "num_attention_heads", "spatial_merge_size": "merge_size"},
    _restore,
)
