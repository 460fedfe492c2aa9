"""What every tower is: a row of blocks over a tile's patches.

Patches come a token at a time, so that merging a token's patches is a reshape. A patch's values are by row, column and
channel. The canonical names of tensors are llama.cpp's, which are the same for every tower.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.formats.computed import computed_tensor
from jaxinfer.images.tiles import ImageFormat
from jaxinfer.models.config import MAX_LAYERS, ConfigFields, ModelConfig
from jaxinfer.models.layers import UsesOps, parameter
from jaxinfer.models.rope import rotate
from jaxinfer.models.weights import Axis, Heads, Vector
from jaxinfer.ops.text_attention import attend_within_texts

CHANNELS = 3
_MOST_PATCHES = 2**18


class Patches(NamedTuple):
    """What a tower's blocks hand on. The first is given pixels as `values`, and the last gives a row per token."""

    values: Array
    places: Int[Array, "patches 2"]
    """By row and column."""
    grid: Int[Array, " 2"]
    """How many rows and columns there are. The patches after those are padding."""
    rotations: Float[Array, "2 patches pairs"] | None = None

    @property
    def live(self) -> Int[Array, ""]:
        return self.grid[0] * self.grid[1]


def cut_into_patches(pixels: np.ndarray, patch_side: int, merge: int, tokens: int) -> Patches:
    """Padded to so many tokens."""
    grid = np.array(pixels.shape[:2], np.int32) // patch_side

    def by_token(image: np.ndarray, side: int) -> np.ndarray:
        squares = image.reshape(grid[0] // merge, merge, side, grid[1] // merge, merge, side, -1)
        rows = squares.transpose(0, 3, 1, 4, 2, 5, 6).reshape(grid.prod(), -1)
        return np.pad(rows, ((0, tokens * merge**2 - len(rows)), (0, 0)))

    places = np.indices(tuple(grid), np.int32).transpose(1, 2, 0)
    return Patches(by_token(pixels, patch_side), by_token(places, 1), grid)  # type: ignore[arg-type]


@dataclass(frozen=True)
class TowerConfig:
    whole: ConfigFields
    vision: ConfigFields
    processor: ConfigFields
    text: ModelConfig
    tensors: Mapping[str, StoredTensor]
    """By canonical name. A file may say by these what its keys leave out. A plan from a config has none."""
    most_tokens: int | None
    """What `--image-max-tokens` asks for."""

    @property
    def hidden(self) -> Axis:
        return Axis("hidden", self.vision.count("hidden_size"))

    @property
    def inner(self) -> Axis:
        return Axis("inner", self.vision.count("intermediate_size"))

    @property
    def output(self) -> Axis:
        return Axis("hidden", self.text.hidden_size)

    @property
    def patch_side(self) -> int:
        return self.vision.count("patch_size", most=256)

    @property
    def patch(self) -> Axis:
        return Axis("whole", CHANNELS * self.patch_side**2)

    @property
    def layer_scopes(self) -> list[str]:
        return [f"v.blk.{index}" for index in range(self.vision.count("num_hidden_layers", most=MAX_LAYERS))]

    @property
    def heads(self) -> Heads:
        count = self.vision.count("num_attention_heads")
        size = self.vision.count("head_dim", self.hidden.size // count)
        return Heads(count, self.vision.count("num_key_value_heads", count), size)

    @property
    def epsilon(self) -> float:
        return self.vision.number("layer_norm_eps", self.vision.number("rms_norm_eps", 1e-6))

    def resample(self, usual: int) -> int:
        return self.processor.count("resample", usual, least=0, most=5)

    def pixel_scaling(self, mean: float = 0.5, deviation: float = 0.5) -> "PixelScaling":
        own = self.processor
        scale = own.number("rescale_factor", 1 / 255) if own.switch("do_rescale", True) else 1.0
        if not own.switch("do_normalize", True):
            return PixelScaling((scale,) * CHANNELS, (0.0,) * CHANNELS)
        means = own.items("image_mean") or [mean] * CHANNELS
        if len(means) != CHANNELS or not all(isinstance(each, int | float) for each in means):
            own.reject("image_mean", f"a list of {CHANNELS} numbers")
        deviations = np.array(own.numbers("image_std", CHANNELS) if own.has("image_std") else [deviation] * CHANNELS)
        return PixelScaling(tuple((scale / deviations).tolist()), tuple((-np.array(means) / deviations).tolist()))


@dataclass(frozen=True)
class PixelScaling:
    factors: tuple[float, ...]
    offsets: tuple[float, ...]

    def __call__(self, pixels: Array) -> Float[Array, "patches values"]:
        repeats = pixels.shape[1] // CHANNELS
        factors, offsets = (np.tile(np.float32(each), repeats) for each in (self.factors, self.offsets))  # type: ignore[arg-type]
        return pixels * factors + offsets


class TowerBlock(UsesOps):
    """`(patches, dtype) -> patches`, where `dtype` is that of the activations."""

    def __call__(self, patches: Patches, dtype: str) -> Patches:
        raise NotImplementedError

    def attend(self, patches: Patches, vectors: Sequence[Array], scale: float) -> Float[Array, "patches width"]:
        """`vectors` are the queries, keys and values, by head."""
        queries, keys, values = vectors
        if patches.rotations is not None:
            queries, keys = rotate(queries, patches.rotations), rotate(keys, patches.rotations)
        starts = jnp.stack([jnp.int32(0), patches.live])
        return attend_within_texts(self.ops, queries, keys, values, starts, scale).reshape(len(queries), -1)


class PositionTable(UsesOps):
    """Some rows of a tensor whose last axis is the tower's width."""

    def __init__(self, shape: tuple[int, ...], rows: int, first: int = 0) -> None:
        self.width = shape[-1]
        vector = Vector("v.position_embd.weight", Axis("whole", rows), shape, "bias", first, per_entry=self.width)
        self.table = parameter(vector)

    def __call__(self, rows: Int[Array, " patches"]) -> Float[Array, "patches width"]:
        return self.table.get_value().reshape(-1, self.width).at[rows].get(mode="clip")


def axial_rotations(places: Int[Array, "patches 2"], head_size: int, base: float) -> Float[Array, "2 patches pairs"]:
    """Half of a head's pairs turn with each of the two coordinates."""
    frequencies = np.float32(base) ** -(np.arange(0, head_size // 2, 2, dtype=np.float32) / (head_size // 2))
    angles = (places[:, :, None] * frequencies).reshape(len(places), -1)
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)])


@dataclass(frozen=True)
class Tower:
    """Abstract: its weights are placeholders."""

    blocks: Sequence[TowerBlock]
    format: ImageFormat
    merge: int
    """A token stands for this many patches on a side."""
    heads: Heads | None = None
    has_one_size: bool = True
    """Whether all tiles are near the largest, so that one set of programs serves them."""
    own_most_tokens: int | None = None
    """What the checkpoint allows for an image, if that is more than the format does."""

    @property
    def most_patches(self) -> int:
        return self.format.most_tokens * self.merge**2

    @property
    def is_absurd(self) -> bool:
        return self.most_patches > _MOST_PATCHES


Tensors = dict[str, StoredTensor]


@dataclass(frozen=True)
class TowerFamily:
    build: Callable[[TowerConfig], Tower]
    projector_type: str
    """llama.cpp's name for it."""
    renames: Mapping[str, str]
    """Regular expressions and their replacements, which in order turn transformers' names into canonical ones."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes for fields that a `vision_config` leaves out."""
    synonyms: Mapping[str, str] = field(default_factory=dict)
    """Our name of a field, by the family's."""
    restore: Callable[[Tensors, bool], Tensors] = lambda tensors, is_gguf: {}
    """Given all tensors and whether they are an mmproj's, those that the blocks need in another form."""


def flat_kernel(tensor: StoredTensor, *more: StoredTensor) -> StoredTensor:
    """A convolution `[outputs, channels, ..., rows, columns]` as a matrix. A still image repeats in every frame."""
    if len(tensor.shape) < 4 or CHANNELS not in (tensor.shape[1], tensor.shape[-1]):
        return tensor
    channel_axis = 1 if tensor.shape[1] == CHANNELS else len(tensor.shape) - 1  # MLX has them last.
    outputs, *_, rows, columns = (size for axis, size in enumerate(tensor.shape) if axis != channel_axis)
    inputs = rows * columns * CHANNELS

    def values() -> np.ndarray:
        frames = (np.moveaxis(each.read_values(), channel_axis, -1) for each in (tensor, *more))
        return np.concatenate([each.reshape(outputs, -1, inputs) for each in frames], axis=1).sum(axis=1)

    return computed_tensor((outputs, inputs), tensor.file, values)
