"""Checkpoints made from other checkpoints: estimated from a config, quantized while loading, or filled at random."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import NoReturn

from jaxinfer.errors import CheckpointError, UsageError
from jaxinfer.formats.checkpoint import Checkpoint, Role, StoredTensor
from jaxinfer.formats.configs import CONFIG_FILE
from jaxinfer.formats.dummy import random_rows, random_table, random_values
from jaxinfer.formats.schemes.scheme import Estimate, Scheme
from jaxinfer.formats.schemes.table import find_scheme
from jaxinfer.options import LOAD_TIME_QUANTIZATIONS, EngineOptions
from jaxinfer.quant.encoding import Encoding
from jaxinfer.quant.pack import FLOAT_DTYPES
from jaxinfer.quant.quantize import INT4, INT6, INT8, NF4, quantize
from jaxinfer.quant.tensor import QuantizedTensor

RECIPES = {"int8": (INT8, INT8), "int4": (INT4, INT6), "nf4": (NF4, INT6)}
"""The encoding of most matrices, then that of the sensitive ones."""
QUANTIZERS_VERSION = 1
"""Part of a fingerprint. Raise it when a quantizer's results change, or cached weights will be stale."""


def with_estimated_tensors(
    checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]], roles: Mapping[str, Role]
) -> Checkpoint:
    """Describes the tensors that a checkpoint with this config would have. They cannot be read."""
    scheme = find_scheme(checkpoint.config)
    saved_type = checkpoint.config.get("dtype")
    dense = Encoding("dense", next((known for known in FLOAT_DTYPES if known == saved_type), "float16"))
    missing = checkpoint.missing_weights or f"The weights are missing: {checkpoint.name} holds no tensors."

    def describe(name: str, shape: tuple[int, ...]) -> StoredTensor:
        role = roles[name]
        estimate = _estimate(scheme, name, shape, role) if scheme else None
        encoding, stored_bytes, stored_inputs = estimate or Estimate(
            dense, prod(shape) * FLOAT_DTYPES[dense.float_type].itemsize
        )
        return unreadable_tensor(shape, encoding, stored_bytes, role, missing, stored_inputs)

    tensors = {name: describe(name, shape) for name, shape in shapes.items()}
    return replace(checkpoint, tensors=tensors, missing_weights=missing)


def unreadable_tensor(
    shape: tuple[int, ...],
    encoding: Encoding,
    stored_bytes: int,
    role: Role,
    why: str,
    stored_inputs: int | None = None,
) -> StoredTensor:
    refuse = partial(_refuse, why)
    return StoredTensor(shape, encoding, CONFIG_FILE, stored_bytes, refuse, refuse, stored_inputs, role)


def apply_load_options(checkpoint: Checkpoint, options: EngineOptions) -> Checkpoint:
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
        if _is_quantizable(tensor.shape, tensor.role):
            encoding = wider if _is_sensitive(tensor) else usual
            tensors[name] = replace(
                tensor, encoding=encoding, read_rows=partial(_quantize_rows, name, tensor, encoding)
            )
    transforms = (*checkpoint.transforms, f"{quantization}-{QUANTIZERS_VERSION}")
    return replace(checkpoint, tensors=tensors, quantization=quantization, transforms=transforms)


def with_dummy_weights(checkpoint: Checkpoint, seed: int) -> Checkpoint:
    """The same shapes and encodings, with nothing to download or read."""
    tensors = {
        name: replace(
            tensor,
            read_rows=random_table(name, tensor, seed)
            if tensor.role == "table"
            else partial(random_rows, name, tensor, seed),
            read_values=partial(random_values, name, tensor, seed),
        )
        for name, tensor in checkpoint.tensors.items()
    }
    return replace(
        checkpoint,
        tensors=tensors,
        missing_weights=None,
        fetch=lambda: None,
        download_bytes=0,
        transforms=(*checkpoint.transforms, f"dummy-{seed}"),
        notes=(*checkpoint.notes, "The weights are random (--load-format dummy), so the output means nothing."),
    )


def _refuse(why: str, *_: int) -> NoReturn:
    raise CheckpointError(why)


def _estimate(scheme: Scheme, name: str, shape: tuple[int, ...], role: Role) -> Estimate | None:
    if getattr(scheme, "quantizes_every_matrix", False) and len(shape) == 2 and role not in ("scale", "bias"):
        return scheme.estimate(name.removesuffix(".weight"), *shape)
    if role == "embedding" or not _is_quantizable(shape, role):
        return None
    estimate = scheme.estimate(name.removesuffix(".weight"), *shape)
    # The schemes have rules of their own for the head, and know it by transformers' usual name.
    return scheme.estimate("lm_head", *shape) if estimate and role == "head" else estimate


def _is_quantizable(shape: tuple[int, ...], role: Role) -> bool:
    """Routers and gates are small. An error in one changes which experts run, or compounds along a sequence.

    A table is never loaded, so quantizing it would save nothing.
    """
    return len(shape) == 2 and role not in ("router", "gate", "scale", "bias", "table", "adapter")


def _is_sensitive(tensor: StoredTensor) -> bool:
    """Keys and values that several heads share are few weights, and an error in one reaches all those heads."""
    outputs, inputs = tensor.shape
    return tensor.role in ("embedding", "head") or (tensor.role == "key_value" and outputs < inputs)


def _quantize_rows(name: str, source: StoredTensor, encoding: Encoding, start: int, stop: int) -> QuantizedTensor:
    try:
        return quantize(source.read_rows(start, stop), encoding)
    except FloatingPointError:
        raise CheckpointError(
            f"{name} in {source.file} holds weights that are NaN, infinite or huge, so it cannot be quantized. "
            "The file may be damaged; download it again."
        ) from None
