"""Checkpoints made from other checkpoints: estimated from a config, quantized while loading, or filled at random."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NoReturn

from jaxinfer.errors import CheckpointError, UsageError
from jaxinfer.formats.checkpoint import Checkpoint, StoredTensor
from jaxinfer.formats.configs import CONFIG_FILE, text_config
from jaxinfer.formats.dummy import random_rows, random_values
from jaxinfer.formats.schemes.scheme import Estimate
from jaxinfer.formats.schemes.table import find_scheme
from jaxinfer.options import LOAD_TIME_QUANTIZATIONS, EngineOptions
from jaxinfer.quant.encoding import Encoding, FloatType
from jaxinfer.quant.pack import FLOAT_DTYPES
from jaxinfer.quant.quantize import INT4, INT6, INT8, NF4, quantize
from jaxinfer.quant.tensor import QuantizedTensor

_EMBEDDING_TENSOR = "model.embed_tokens.weight"
_HEAD_TENSOR = "lm_head.weight"
ROUTERS = (".gate.weight", "_gate.weight")

RECIPES = {"int8": (INT8, INT8), "int4": (INT4, INT6), "nf4": (NF4, INT6)}
"""The encoding of most matrices, then that of the sensitive ones."""
QUANTIZERS_VERSION = 1
"""Part of a fingerprint. Raise it when a quantizer's results change, or cached weights will be stale."""


def with_estimated_tensors(checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]]) -> Checkpoint:
    """Describes the tensors that a checkpoint with this config would have. They cannot be read."""
    scheme = find_scheme(checkpoint.config)
    dense = Encoding("dense", _float_type(checkpoint.config))
    missing = checkpoint.missing_weights or f"The weights are missing: {checkpoint.name} holds no tensors."

    def unreadable(*_: int) -> NoReturn:
        raise CheckpointError(missing)

    def describe(name: str, shape: tuple[int, ...]) -> StoredTensor:
        estimate = None
        if scheme and _is_quantizable(name, shape) and name != _EMBEDDING_TENSOR:
            estimate = scheme.estimate(name.removesuffix(".weight"), *shape)
        encoding, stored_bytes, stored_inputs = estimate or Estimate(
            dense, prod(shape) * FLOAT_DTYPES[dense.float_type].itemsize
        )
        return StoredTensor(shape, encoding, CONFIG_FILE, stored_bytes, unreadable, unreadable, stored_inputs)

    tensors = {name: describe(name, shape) for name, shape in shapes.items()}
    return replace(checkpoint, tensors=tensors, missing_weights=missing)


def as_options_ask(checkpoint: Checkpoint, options: EngineOptions) -> Checkpoint:
    if options.quantization in LOAD_TIME_QUANTIZATIONS:
        checkpoint = quantized(checkpoint, options.quantization)
    return with_dummy_weights(checkpoint, options.seed or 0) if options.load_format == "dummy" else checkpoint


def quantized(checkpoint: Checkpoint, quantization: str) -> Checkpoint:
    """Nothing is read now: each slice is quantized when it is asked for."""
    if checkpoint.quantization == quantization:
        return checkpoint
    if checkpoint.quantization:
        raise UsageError(
            f"{checkpoint.name} is already quantized, as {checkpoint.quantization}, and {quantization} is made from a "
            "16-bit checkpoint. Leave out --quantization, --load-in-4bit and --load-in-8bit to run it as it is."
        )
    usual, wider = RECIPES[quantization]
    tensors = dict(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        if _is_quantizable(name, tensor.shape):
            encoding = wider if _is_sensitive(name, tensor.shape) else usual
            tensors[name] = replace(
                tensor, encoding=encoding, read_rows=partial(_quantize_rows, name, tensor, encoding)
            )
    fingerprint = f"{checkpoint.fingerprint}-{quantization}-{QUANTIZERS_VERSION}"
    return replace(checkpoint, tensors=tensors, quantization=quantization, fingerprint=fingerprint)


def with_dummy_weights(checkpoint: Checkpoint, seed: int) -> Checkpoint:
    """The same shapes and encodings, with nothing to download or read."""
    tensors = {
        name: replace(
            tensor,
            read_rows=partial(random_rows, name, tensor, seed),
            read_values=partial(random_values, name, tensor.shape, seed),
        )
        for name, tensor in checkpoint.tensors.items()
    }
    return replace(
        checkpoint,
        tensors=tensors,
        missing_weights=None,
        fetch=lambda: None,
        download_bytes=0,
        fingerprint=f"{checkpoint.fingerprint}-dummy-{seed}",
        notes=(*checkpoint.notes, "The weights are random (--load-format dummy), so the output means nothing."),
    )


def _is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    """Routers are small, and a rounding error in one changes which experts run."""
    return len(shape) == 2 and "norm" not in name and not name.endswith(ROUTERS)


def _is_sensitive(name: str, shape: tuple[int, ...]) -> bool:
    """Keys and values that several heads share are few weights, and an error in one reaches all those heads."""
    outputs, inputs = shape
    return name in (_EMBEDDING_TENSOR, _HEAD_TENSOR) or (
        name.endswith((".k_proj.weight", ".v_proj.weight")) and outputs < inputs
    )


def _float_type(config: Mapping[str, Any]) -> FloatType:
    fields = {**text_config(config), **config}
    named = str(fields.get("dtype") or fields.get("torch_dtype")).removeprefix("torch.")
    return next((float_type for float_type in FLOAT_DTYPES if float_type == named), "float16")


def _quantize_rows(name: str, source: StoredTensor, encoding: Encoding, start: int, stop: int) -> QuantizedTensor:
    try:
        return quantize(source.read_rows(start, stop), encoding)
    except FloatingPointError:
        raise CheckpointError(
            f"{name} in {source.file} holds weights that are NaN, infinite or huge, so it cannot be quantized. "
            "The file may be damaged; download it again."
        ) from None
