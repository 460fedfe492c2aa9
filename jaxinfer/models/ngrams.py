"""Embeddings of each token's latest n-grams, which are hashed into one large table and added to every stream."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, count, islice

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinfer.models.batch import Batch
from jaxinfer.models.block import Block
from jaxinfer.models.config import ConfigFields, ModelConfig
from jaxinfer.models.convolution import ShortConvolution
from jaxinfer.models.layers import Expand
from jaxinfer.models.streams import StreamNorm, Streams, stream_count, stream_scratch
from jaxinfer.models.tables import Table
from jaxinfer.models.weights import Axis, matrix
from jaxinfer.ops.workspace import Need
from jaxinfer.quant.encoding import round_up

_LONGEST_NGRAM, _MOST_HEADS_PER_NGRAM, _WIDEST_CONVOLUTION, _MOST_SHARDS = 8, 64, 64, 4096
_LARGEST_PRODUCT = 2**63 - 1
_SEEDS_PER_TABLE = 10007
_LEAST_AGREEMENT = 1e-6


@dataclass(frozen=True)
class NgramHash:
    """Gives a token a row for each head. The first heads hash the last two tokens, the next the last three, and on."""

    multipliers: tuple[int, ...]
    """For the token itself, then for the one before it, and so on."""
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    """With `sizes`, each head's rows of the table."""
    end_id: int
    """An n-gram does not reach back past this token, which stands for all that came before it."""

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        own, earlier = windows[:, -1:], windows[:, -2::-1]
        is_cut = np.logical_or.accumulate((earlier < 0) | (earlier == self.end_id), axis=1)
        tokens = np.concatenate([own, np.where(is_cut, self.end_id, earlier)], axis=1)
        hashes = np.bitwise_xor.accumulate(tokens * np.array(self.multipliers, np.int64), axis=1)[:, 1:]
        return hashes.repeat(len(self.sizes) // hashes.shape[1], axis=1) % self.sizes + self.offsets


def read_hash(config: ModelConfig, table_number: int) -> NgramHash:
    """A GGUF states the constants. Other checkpoints hold them as tensors, which follow from the config."""
    fields = config.fields
    longest = fields.count("ngram_size", least=2, most=_LONGEST_NGRAM)
    heads = (longest - 1) * fields.count("heads_per_ngram", most=_MOST_HEADS_PER_NGRAM)
    largest_multiplier = _LARGEST_PRODUCT // config.vocab_size
    end_id = fields.values.get("eos_token_id")
    end_id = end_id[0] if isinstance(end_id, list) and end_id else end_id
    if type(end_id) is not int or not 0 <= end_id < config.vocab_size:
        fields.reject("eos_token_id", "a token of the vocabulary, since n-grams start again after it")
    if fields.has("ngram_multipliers"):
        return NgramHash(
            _integers(fields, "ngram_multipliers", longest, range(1, largest_multiplier + 1)),
            _integers(fields, "ngram_head_sizes", heads, range(1, 2**40)),
            _integers(fields, "ngram_head_offsets", heads, range(2**40)),
            end_id,
        )
    seed = fields.count("seed", least=0, most=2**64 - 1) + _SEEDS_PER_TABLE * table_number
    multipliers = (2 * (_split_mix(seed, index + 2) % (largest_multiplier // 2)) + 1 for index in range(longest))
    sizes = _primes_from(fields.count("ngram_vocab_size_base"), (table_number + 1) * heads)[-heads:]
    return NgramHash(tuple(multipliers), sizes, tuple(accumulate(sizes[:-1], initial=0)), end_id)


def _integers(fields: ConfigFields, name: str, length: int, allowed: range) -> tuple[int, ...]:
    values = fields.items(name)
    if len(values) != length or not all(type(value) is int and value in allowed for value in values):
        fields.reject(name, f"a list of {length} whole numbers from {allowed.start} to {allowed.stop - 1}")
    return tuple(values)


def _split_mix(seed: int, draws: int) -> int:
    """The last of so many draws from the SplitMix64 generator."""
    value = (seed + draws * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        value = (value ^ value >> shift) * factor % 2**64
    return value ^ value >> 31


@cache
def _primes_from(least: int, wanted: int) -> tuple[int, ...]:
    primes = (n for n in count(max(least, 2)) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
    return tuple(islice(primes, wanted))


def read_table(config: ModelConfig, scope: str, table_number: int) -> Table:
    fields, hashing = config.fields, read_hash(config, table_number)
    heads, used_rows = len(hashing.sizes), max(map(sum, zip(hashing.offsets, hashing.sizes, strict=True)))
    width, spare = divmod(fields.count("ple_embed_dim", config.hidden_size), heads)
    if spare:
        fields.reject("ple_embed_dim", f"a multiple of the {heads} n-gram heads")
    padded_rows = round_up(used_rows, fields.count("make_ngram_vocab_size_divisible_by"))
    rows = fields.count("ngram_rows", padded_rows, least=used_rows, most=2**41)
    shards = range(fields.count("split_ngram_parts", most=min(_MOST_SHARDS, rows)))
    sources = tuple(f"{scope}.shard_{shard}.weight" for shard in shards)
    return Table(sources, rows, width, hashing, rows_per_token=heads, look_back=len(hashing.multipliers) - 1)


class NgramBlock(Block):
    """Each stream takes as much of the n-grams' value as it agrees with their key, and a convolution of that."""

    def __init__(self, config: ModelConfig, scope: str, table_number: int) -> None:
        table = read_table(config, f"{scope}.ple_embedding.ngram_embedding", table_number)
        looked_up = Axis("whole", table.rows_per_token * table.width)
        hidden, wide = Axis("hidden", config.hidden_size), Axis("whole", stream_count(config) * config.hidden_size)
        self.projections = Expand(
            [matrix(f"{scope}.key_proj", wide, looked_up), matrix(f"{scope}.value_proj", hidden, looked_up)]
        )
        self.key_norm, self.query_norm, self.convolution_norm = (
            StreamNorm(config, f"{scope}.norm_{name}") for name in ("key", "query", "conv")
        )
        width = config.fields.count("ple_conv_kernel_size", least=2, most=_WIDEST_CONVOLUTION)
        self.convolution = ShortConvolution(f"{scope}.conv1d", [wide], width, dilation=table.look_back + 1)
        self.state, self.tables, self.scratch = self.convolution.state, (table,), stream_scratch(config, 4)

    def __call__(self, hidden: Streams, tails: tuple[Array, ...], batch: Batch) -> tuple[Streams, tuple[Array, ...]]:
        residual = hidden.residual
        looked_up = batch.table_rows(self.tables[0]).astype(residual.dtype)
        keys, value = self.projections(looked_up, batch.live_rows, jnp.float32)
        products = self.key_norm(keys) * self.query_norm(residual.astype(jnp.float32))
        agreement = products.sum(axis=-1, keepdims=True) * value.shape[1] ** -0.5
        gates = jax.nn.sigmoid(jnp.sign(agreement) * jnp.sqrt(jnp.maximum(jnp.abs(agreement), _LEAST_AGREEMENT)))
        taken = (gates * value[:, None]).reshape(residual.shape)
        (nearby,), tails = self.convolution([self.convolution_norm(taken).reshape(residual.shape)], tails, batch)
        return Streams((residual + taken + jax.nn.silu(nearby)).astype(residual.dtype)), tails

    def needs(self, devices: int) -> tuple[Need, ...]:
        return self.scratch, self.convolution.scratch(devices)
