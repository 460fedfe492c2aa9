"""SigLIP, which Gemma 3 and SmolVLM put before projectors of their own. Qwen's tower has its layers too."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp

from jaxinfer.formats.computed import computed_tensor
from jaxinfer.images.tiles import Cut, ImageFormat, Size, View
from jaxinfer.models.feed_forward import ACTIVATIONS, UngatedMLP
from jaxinfer.models.layers import Contract, Expand, LayerNorm, Norm, norm_scale
from jaxinfer.models.vision.tower import (
    Patches,
    PositionTable,
    Tensors,
    Tower,
    TowerBlock,
    TowerConfig,
    TowerFamily,
    flat_kernel,
)
from jaxinfer.models.weights import Axis, Matrix, matrix
from jaxinfer.quant.encoding import round_up

KERNEL = "v.patch_embd.weight"
_BILINEAR, _LANCZOS = 2, 1
_LONGEST_EDGE = 4096
# SmolVLM has tokens for this many rows and columns of tiles.
_MOST_TILES_ON_A_SIDE = 6


class _Stem(TowerBlock):
    def __init__(self, config: TowerConfig, side: int) -> None:
        self.scaling, self.side = config.pixel_scaling(), side
        self.projection = Expand([matrix("v.patch_embd", config.hidden, config.patch)], bias=True)
        self.positions = PositionTable((side**2, config.hidden.size), side**2)

    def __call__(self, patches: Patches, dtype: str) -> Patches:
        [x] = self.projection(self.scaling(patches.values).astype(dtype), patches.live, jnp.float32)
        x += self.positions(patches.places[:, 0] * self.side + patches.places[:, 1])
        return patches._replace(values=x.astype(dtype))


class Layer(TowerBlock):
    def __init__(self, config: TowerConfig, scope: str, qkv: Sequence[Matrix] | None = None) -> None:
        heads, hidden, inner = config.heads, config.hidden, config.inner
        axes = {"q": heads.queries(), "k": heads.keys(), "v": heads.keys()}
        self.first_norm, self.second_norm = (LayerNorm(f"{scope}.ln{n}", hidden.size, config.epsilon) for n in (1, 2))
        self.qkv = Expand(qkv or [matrix(f"{scope}.attn_{name}", axes[name], hidden) for name in axes], bias=True)
        self.output = Contract(matrix(f"{scope}.attn_out", hidden, heads.queries()), bias=True)
        up, down = matrix(f"{scope}.ffn_up", inner, hidden), matrix(f"{scope}.ffn_down", hidden, inner)
        activation = config.vision.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh")
        self.mlp, self.head_size = UngatedMLP(up, down, activation, bias=True), heads.size

    def __call__(self, patches: Patches, dtype: str) -> Patches:
        x, live = patches.values, patches.live
        vectors = [y.reshape(len(x), -1, self.head_size) for y in self.qkv(self.first_norm(x), live)]
        x += self.output(self.attend(patches, vectors, self.head_size**-0.5), live)
        return patches._replace(values=x + self.mlp(self.second_norm(x), live))


class _Projector(TowerBlock):
    """Gemma 3 takes the mean of a token's patches, and norms it. SmolVLM lays them side by side."""

    def __init__(self, config: TowerConfig, merge: int, projection: Matrix, mean_norm: Norm | None = None) -> None:
        self.norm = LayerNorm("v.post_ln", config.hidden.size, config.epsilon)
        self.merged, self.mean_norm, self.projection = merge**2, mean_norm, Expand([projection])

    def __call__(self, patches: Patches, dtype: str) -> Patches:
        x = self.norm(patches.values).reshape(-1, self.merged, patches.values.shape[1])
        x = x.reshape(len(x), -1) if self.mean_norm is None else self.mean_norm(x.mean(axis=1, dtype=jnp.float32))
        return patches._replace(values=self.projection(x.astype(dtype), None, jnp.float32)[0])


def _tower(config: TowerConfig, merge: int, projector: _Projector, form: ImageFormat) -> Tower:
    side = config.vision.count("image_size") // config.patch_side
    if not merge or side % merge or not side:
        config.vision.reject("image_size", "a whole number of tokens")
    layers = [Layer(config, scope) for scope in config.layer_scopes]
    return Tower([_Stem(config, side), *layers, projector], form, merge, config.heads)


def _build_gemma3(config: TowerConfig) -> Tower:
    size = Size(*[config.vision.count("image_size", most=_LONGEST_EDGE)] * 2)
    config.processor.refuse("do_pan_and_scan")
    tokens_on_a_side = int(config.whole.count("mm_tokens_per_image", 256) ** 0.5)
    merge = config.vision.count("merge_size", size.width // config.patch_side // tokens_on_a_side)
    cut = Cut((size,), ("\n\n<start_of_image>", View(size), "<end_of_image>\n\n"))
    side = merge * config.patch_side
    form = ImageFormat(
        lambda _: cut,
        side,
        (size.width // side) ** 2,
        config.resample(_BILINEAR),
        "<start_of_image>",
        "<image_soft_token>",
        is_seen_whole=True,
    )
    norm = Norm(norm_scale("mm.soft_emb_norm", config.hidden.size), config.epsilon, scale_offset=1.0)
    projection = matrix("mm.input_projection", config.output, config.hidden)
    return _tower(config, merge, _Projector(config, merge, projection, norm), form)


def _build_smolvlm(config: TowerConfig) -> Tower:
    tile = config.vision.count("image_size", most=_LONGEST_EDGE)
    merge = config.vision.count("merge_size", config.whole.count("scale_factor", 2))
    side = merge * config.patch_side
    tile_tokens = max(1, tile // side) ** 2
    longest = config.processor.section("size").count("longest_edge", 4 * tile)
    splits = config.processor.switch("do_image_splitting", True)
    if config.most_tokens:  # The tiles of a square, and the whole beside them.
        longest = max(1, int(max(0, config.most_tokens // tile_tokens - 1) ** 0.5)) * tile
    cut = partial(_cut_into_squares, tile, min(longest, _LONGEST_EDGE, _MOST_TILES_ON_A_SIDE * tile), splits)
    form = ImageFormat(cut, side, tile_tokens, config.resample(_LANCZOS), "<image>", "<image>")
    projection = matrix("mm.model.fc", config.output, Axis("whole", config.hidden.size * merge**2))
    return _tower(config, merge, _Projector(config, merge, projection), form)


def _cut_into_squares(tile: int, longest: int, splits: bool, size: Size) -> Cut:
    """The long side becomes `longest`, both sides are stretched to whole tiles, and a small copy of all comes last."""
    is_wide, square = size.width >= size.height, Size(tile, tile)

    def with_long_side(like: Size, long_side: int, multiple: int) -> Size:
        ratio = like.width / like.height
        short_side = max(1, round_up(int(long_side / ratio if is_wide else long_side * ratio), multiple))
        return Size(long_side, short_side) if is_wide else Size(short_side, long_side)

    scaled = with_long_side(size, longest, 2)
    tiled = with_long_side(scaled, round_up(longest, tile), tile) if splits else square
    tiled = Size(max(tiled.width, tile), max(tiled.height, tile))
    pieces: list[str | View] = []
    for row in range(tiled.height // tile) if tiled != square else ():
        for column in range(tiled.width // tile):
            label = f"<fake_token_around_image><row_{row + 1}_col_{column + 1}>"
            pieces += [label, View(square, (column * tile, row * tile))]
        pieces.append("\n")
    label = "\n" * bool(pieces) + "<fake_token_around_image><global-img>"
    return Cut((scaled, tiled), (*pieces, label, View(square), "<fake_token_around_image>"))


def _restore(tensors: Tensors, is_gguf: bool) -> Tensors:
    restored = {KERNEL: flat_kernel(tensors[KERNEL])} if KERNEL in tensors else {}
    up_bias, norm = tensors.get("v.blk.0.ffn_up.bias"), tensors.get("v.blk.0.ln1.bias")
    if is_gguf and up_bias and norm and up_bias.shape == norm.shape != tensors.get("v.blk.0.ffn_down.bias", norm).shape:
        # Earlier converters gave these two each other's names.
        for one, other in (("ffn_up", "ffn_down"), ("ffn_down", "ffn_up")):
            restored |= {name.replace(one, other): tensor for name, tensor in tensors.items() if one in name}
    if projection := tensors.get(name := "mm.input_projection.weight"):
        restored[name] = computed_tensor(projection.shape[::-1], projection.file, lambda: projection.read_values().T)
    if is_gguf and (scale := tensors.get(name := "mm.soft_emb_norm.weight")):
        restored[name] = computed_tensor(scale.shape, scale.file, lambda: scale.read_values() - 1)
    return restored


_RENAMES = {
    r"^(vision_tower\.)?(vision_model\.)?(?=embeddings|encoder|post_layernorm)": "v.",
    r"embeddings\.patch_embedding": "patch_embd",
    r"embeddings\.position_embedding": "position_embd",
    r"encoder\.layers": "blk",
    r"layer_norm(\d)": r"ln\1",
    r"self_attn\.(q|k|v|out)_proj": r"attn_\1",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    r"post_layernorm": "post_ln",
    r"^connector\.modality_projection\.proj": "mm.model.fc",
    r"^multi_modal_projector\.mm_input_projection_weight": "mm.input_projection.weight",
    r"^multi_modal_projector\.mm_": "mm.",
}
_DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}

GEMMA3_TOWER = TowerFamily(
    _build_gemma3,
    "gemma3",
    _RENAMES,
    _DEFAULTS | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16},
    restore=_restore,
)
SMOLVLM_TOWER = TowerFamily(
    _build_smolvlm,
    "idefics3",
    _RENAMES,
    _DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    restore=_restore,
)
