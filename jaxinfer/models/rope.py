"""Rotary position embeddings, and the ways in which configs stretch them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinfer.models.config import ConfigFields, ModelConfig, rope_section
from jaxinfer.models.synonyms import is_by_layer_kind


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians per position, one per pair of rotated values. The rest of a head passes through."""
    gain: float = 1.0
    interleaved: bool = False
    """Pairs are neighbours, not a value from each half."""
    grid_pairs: tuple[int, int] = (0, 0)
    """M-RoPE: how many pairs turn with an image's row, and with its column. Time, row and column take turns."""

    def rotations(self, positions: np.ndarray) -> np.ndarray:
        """Cosines and sines, `[2, tokens, pairs]`. Left to XLA, they would be computed again for every head.

        `positions` is `[tokens]`, or `[3, tokens]` for time, row and column.
        """
        by_pair = positions[:, None]
        if positions.ndim == 2:
            turn, axis = np.divmod(np.arange(len(self.frequencies)), 3)
            by_pair = positions[np.where(turn < np.array((0, *self.grid_pairs))[axis], axis, 0)].T
        angles = by_pair.astype(np.float32) * np.array(self.frequencies, np.float32)
        return np.stack([np.cos(angles), np.sin(angles)]) * np.float32(self.gain)

    def __call__(
        self, x: Float[Array, "tokens heads head_dim"], rotations: Float[Array, "2 tokens pairs"]
    ) -> Float[Array, "tokens heads head_dim"]:
        return rotate(x, rotations, interleaved=self.interleaved)


def rotate(
    x: Float[Array, "tokens heads head_dim"], rotations: Float[Array, "2 tokens pairs"], *, interleaved: bool = False
) -> Float[Array, "tokens heads head_dim"]:
    pairs = rotations.shape[-1]
    cos, sin = rotations[:, :, None]
    turning = x[..., : 2 * pairs].astype(jnp.float32)
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else jnp.split(turning, 2, axis=-1)
    # Attention only takes dot products of queries and keys, so interleaved pairs need not go back to their places.
    turned = [(a * cos - b * sin).astype(x.dtype), (b * cos + a * sin).astype(x.dtype)]
    return jnp.concatenate([*turned, x[..., 2 * pairs :]], axis=-1)


@dataclass(frozen=True)
class _Setting:
    parameters: ConfigFields
    base: float
    rotated: int
    trained_tokens: int
    original_tokens: int
    """The context before any stretching."""
    context_tokens: int

    def plain_frequencies(self) -> np.ndarray:
        return self.base ** -(np.arange(0, self.rotated, 2) / self.rotated)

    def with_ntk_base(self, factor: float, overshoot: float) -> "_Setting":
        """Raises the base as dynamic NTK does for a sequence `overshoot` times as long as the model was trained for."""
        stretch = factor * (max(overshoot, 1) - 1) + 1
        return replace(self, base=self.base * stretch ** (self.rotated / max(self.rotated - 2, 1)))


Scaled = tuple[np.ndarray, float]


def _default(setting: _Setting) -> Scaled:
    return setting.plain_frequencies(), 1.0


def _linear(setting: _Setting) -> Scaled:
    return setting.plain_frequencies() / setting.parameters.number("factor"), 1.0


def _proportional(setting: _Setting) -> Scaled:
    """Pairs and frequencies are those of a whole head, but only the fastest share of the pairs turn."""
    frequencies = setting.plain_frequencies() / setting.parameters.number("factor", 1.0)
    frequencies[int(setting.parameters.number("partial_rotary_factor", 1.0) * len(frequencies)) :] = 0
    return frequencies, 1.0


def _dynamic(setting: _Setting) -> Scaled:
    overshoot = setting.context_tokens / setting.trained_tokens
    return _default(setting.with_ntk_base(setting.parameters.number("factor"), overshoot))


def _llama3(setting: _Setting) -> Scaled:
    factor, low, high = map(setting.parameters.number, ("factor", "low_freq_factor", "high_freq_factor"))
    frequencies = setting.plain_frequencies()
    turns = frequencies * setting.original_tokens / (2 * math.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return frequencies * (kept + (1 - kept) / factor), 1.0


def _yarn(setting: _Setting) -> Scaled:
    parameters = setting.parameters
    factor = parameters.number("factor", setting.trained_tokens / setting.original_tokens)

    def pair_that_turns(times: float) -> float:
        return setting.rotated / 2 * math.log(setting.original_tokens / (times * 2 * math.pi), setting.base)

    first, last = (
        pair_that_turns(parameters.number("beta_fast", 32)),
        pair_that_turns(parameters.number("beta_slow", 1)),
    )
    if parameters.switch("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, setting.rotated - 1)
    stretched = np.clip((np.arange(setting.rotated // 2) - first) / (last - first or 0.001), 0, 1)

    gain = _yarn_gain(factor, 1)
    if parameters.values.get("mscale") and parameters.values.get("mscale_all_dim"):
        gain = _yarn_gain(factor, parameters.number("mscale")) / _yarn_gain(factor, parameters.number("mscale_all_dim"))
    frequencies = setting.plain_frequencies() * (1 - stretched + stretched / factor)
    return frequencies, parameters.number("attention_factor", gain)


def _yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def yarn_score_gain(fields: ConfigFields) -> float:
    """What latent attention multiplies its scores by, since `Rope.gain` reaches only the rotated part of a head."""
    parameters = rope_section(fields)
    if _kind(parameters) == "default" or not parameters.values.get("mscale_all_dim"):
        return 1.0
    return _yarn_gain(parameters.number("factor"), parameters.number("mscale_all_dim")) ** 2


def _longrope(setting: _Setting) -> Scaled:
    parameters = setting.parameters
    name = "long_factor" if setting.context_tokens > setting.original_tokens else "short_factor"
    factor = max(parameters.number("factor", setting.trained_tokens / setting.original_tokens), 1)
    gain = math.sqrt(1 + math.log(factor) / math.log(max(setting.original_tokens, 2)))
    frequencies = setting.plain_frequencies() / parameters.numbers(name, setting.rotated // 2)
    return frequencies, parameters.number("attention_factor", gain)


_KINDS: dict[str, Callable[[_Setting], Scaled]] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}


def _kind(parameters: ConfigFields) -> str:
    return parameters.choice("rope_type" if parameters.has("rope_type") else "type", _KINDS, "default")


def read_rope(
    config: ModelConfig,
    *,
    parameters: ConfigFields | None = None,
    base_field: str = "rope_theta",
    interleaved: bool = False,
    head_dim: int | None = None,
) -> Rope:
    """Frequencies that would change with a sequence's length are chosen once, for `config.context_tokens`."""
    fields, context_tokens = config.fields, config.context_tokens
    head_dim = head_dim or config.head_dim
    parameters = rope_section(fields) if parameters is None else parameters
    if is_by_layer_kind(parameters.values):
        fields.reject(parameters.prefix.rstrip("."), "the same for every kind of layer in this architecture")
    kind = _kind(parameters)
    share = parameters.number("partial_rotary_factor", fields.number("partial_rotary_factor", 1.0))
    rotated = head_dim if kind == "proportional" else int(head_dim * share)
    if not 0 < rotated <= head_dim or rotated % 2:
        fields.reject("partial_rotary_factor", f"a share of the head size ({head_dim}) that is an even number")
    base = parameters.number("rope_theta", fields.number(base_field, 10_000))
    if base <= 1:
        fields.reject(base_field, "above 1")

    trained_tokens = fields.count("max_position_embeddings")
    original = "original_max_position_embeddings"
    original_tokens = fields.count(original, parameters.count(original, trained_tokens))
    setting = _Setting(parameters, base, rotated, trained_tokens, original_tokens, context_tokens)

    overshoot = context_tokens / config.max_position_embeddings
    if overshoot > 1 and config.context_extension == "YaRN" and kind in ("default", "yarn"):
        stretched = ConfigFields({**parameters.values, "factor": context_tokens / original_tokens}, parameters.prefix)
        kind, setting = "yarn", replace(setting, parameters=stretched)
    elif overshoot > 1 and kind != "dynamic":
        setting = setting.with_ntk_base(overshoot, overshoot)

    frequencies, gain = _KINDS[kind](setting)
    if fields.has("rope_frequency_divisors"):  # How a GGUF carries Llama 3's scaling.
        frequencies = frequencies / fields.numbers("rope_frequency_divisors", rotated // 2)
    return Rope(tuple(frequencies.tolist()), gain, interleaved)
