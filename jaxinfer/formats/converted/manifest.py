"""`jaxinfer.json`: the format's version, the model's configs, and what each tensor's arrays mean."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeGuard, get_args

import numpy as np

from jaxinfer.errors import CheckpointError
from jaxinfer.quant.codebooks import LATTICES, TABLES
from jaxinfer.quant.encoding import BYTE_FLOATS, ArraySpec, Encoding, StoredFloat
from jaxinfer.quant.small_floats import SMALL_FLOATS

MANIFEST_FILE = "jaxinfer.json"
FORMAT_VERSION = 2
"""The newest. A checkpoint is written in the oldest version that has all it holds."""
VALUES = "values"
"""The one array of a tensor that is not a matrix."""
MAX_TENSORS = 1 << 18

TOWER = "vision"
"""The key of a vision tower's config in the model's and, with a dot, how the names of its tensors start."""
TENSOR_NAME = re.compile(r"\w[\w.-]{0,199}", re.ASCII)
"""Names become folders, so they may not lead anywhere else."""
EXPERTS = ".experts."


@dataclass(frozen=True)
class Entry:
    """One tensor, or one projection of all a layer's experts."""

    shape: tuple[int, ...]
    encoding: Encoding | None = None
    """None unless it is a matrix."""
    stored_inputs: int | None = None
    experts: int | None = None

    def array_specs(self) -> dict[str, ArraySpec]:
        """For one expert, if there are several."""
        if self.encoding is None:
            return {VALUES: ArraySpec(self.shape, np.dtype(np.float32))}
        return self.encoding.array_specs(self.shape[0], self.stored_inputs or self.shape[1])

    def tensor_names(self, name: str) -> list[str]:
        if self.experts is None:
            return [name]
        return [name.replace(EXPERTS, f"{EXPERTS}{expert}.", 1) for expert in range(self.experts)]


@dataclass(frozen=True)
class Manifest:
    quantization: str | None
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    tensors: Mapping[str, Entry]


def is_converted(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(Path(path) / MANIFEST_FILE)


def dump_manifest(manifest: Manifest) -> str:
    tensors = {
        name: {key: value for key, value in asdict(entry).items() if value is not None}
        for name, entry in manifest.tensors.items()
    }
    encodings = [entry.encoding for entry in manifest.tensors.values() if entry.encoding]
    version = max(map(_version_needed, encodings), default=1) if TOWER not in manifest.config else 2
    for entry in tensors.values() if version == 1 else ():
        entry.get("encoding", {}).pop("has_output_scales", None)
    fields = {
        "format_version": version,
        "quantization": manifest.quantization,
        "config": dict(manifest.config),
        "generation_config": dict(manifest.generation_config),
        "tensors": tensors,
    }
    return json.dumps(fields, indent=1) + "\n"


def _version_needed(encoding: Encoding) -> int:
    has_new_scales = encoding.has_output_scales or encoding.float_type in BYTE_FLOATS
    return 2 if has_new_scales or encoding.codebook == "e2m1" or encoding.bits == 1 else 1


def parse_manifest(fields: Mapping[str, Any], path: Path) -> Manifest:
    version = fields.get("format_version")
    if _is_count(version) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path.parent} has format version {version}, and this jaxinfer reads up to version {FORMAT_VERSION}. "
            "Upgrade jaxinfer, or convert the original model again."
        )
    try:
        _require(_is_count(version), "format_version must be a whole number above zero")
        for key in ("config", "generation_config", "tensors"):
            _require(isinstance(fields.get(key), dict), f"{key} must be an object")
        _require(isinstance(fields.get("quantization"), str | None), "quantization must be text")
        tensors = {name: _parse_entry(name, entry) for name, entry in fields["tensors"].items()}
        count = sum(entry.experts or 1 for entry in tensors.values())
        _require(0 < count <= MAX_TENSORS, f"it lists {count:,} tensors")
    except ValueError as error:
        raise CheckpointError(f"{path} is damaged: {error}. Convert the original model again.") from None
    return Manifest(fields.get("quantization"), fields["config"], fields["generation_config"], tensors)


def _parse_entry(name: str, fields: Any) -> Entry:
    _require(TENSOR_NAME.fullmatch(name), f"{name!r:.80} cannot be a tensor's name")
    try:
        encoding = Encoding(**fields["encoding"]) if "encoding" in fields else None
        entry = Entry(tuple(fields["shape"]), encoding, fields.get("stored_inputs"), fields.get("experts"))
    except (KeyError, TypeError):
        raise ValueError(f"the fields of {name} are not those of a tensor") from None
    sizes = [*entry.shape, *(size for size in (entry.stored_inputs, entry.experts) if size is not None)]
    _require(entry.shape and all(map(_is_count, sizes)), f"the sizes of {name} must be whole numbers above zero")
    _require((len(entry.shape) == 2) == (encoding is not None), f"{name} needs an encoding if, and only if, a matrix")
    _require(entry.experts is None or EXPERTS in name, f"{name} cannot be a stack of experts")
    if encoding:
        _require(_is_possible(encoding), f"{name} has an encoding that does not exist: {encoding}")
        _require(encoding.permuted or entry.stored_inputs in (None, entry.shape[1]), f"{name} has spare inputs")
    return entry


def _is_possible(encoding: Encoding) -> bool:
    """Kernels take an encoding on trust."""
    blank = Encoding("dense")
    if any(type(value) is not type(getattr(blank, field)) for field, value in vars(encoding).items()):
        return False
    bits, group, subgroup, codebook = encoding.bits, encoding.group_size, encoding.subgroup_size, encoding.codebook
    scaled = 0 < group < 2**31 and group % 16 == 0 and subgroup in (0, 16, 32) and group % (subgroup or 1) == 0
    unscaled = not (bits or group or subgroup or codebook)
    centred = not (encoding.zero_point or encoding.has_zeros or encoding.has_offsets)
    signs = bits == encoding.zero_point == 1 and not (encoding.has_zeros or encoding.has_offsets)
    by_kind = {
        "dense": unscaled and centred,
        "affine": scaled and (signs or bits in (2, 3, 4, 5, 6, 8)) and 0 <= encoding.zero_point < 256 and not codebook,
        "table": scaled and centred and codebook in TABLES and bits == (8 if codebook.startswith("fp8") else 4),
        "lattice": scaled and centred and codebook in LATTICES and not (bits or subgroup),
        "mixed": unscaled and centred and _is_count(encoding.mixed_rows),
    }
    if (encoding.has_output_scales and not scaled) or (encoding.float_type in BYTE_FLOATS and subgroup):
        return False
    if encoding.float_type in BYTE_FLOATS and codebook not in SMALL_FLOATS:
        return False
    return encoding.float_type in get_args(StoredFloat) and by_kind.get(encoding.kind, False)


def _is_count(value: Any) -> TypeGuard[int]:
    return type(value) is int and 0 < value < 2**31


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
