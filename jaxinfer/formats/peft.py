"""Opens a LoRA adapter as PEFT saves it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.formats.computed import computed_tensor
from jaxinfer.formats.files import Folder, ModelFile, fetch_files
from jaxinfer.formats.json_files import read_json
from jaxinfer.formats.locate import Location, open_located
from jaxinfer.formats.safetensors.dense import describe_dense
from jaxinfer.formats.safetensors.header import read_header
from jaxinfer.formats.safetensors.names import SafetensorsNames
from jaxinfer.formats.schemes.patterns import compiled

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_MERGE = "Merge it into its base with PEFT's merge_and_unload, and name the result."
_OTHER_KINDS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "lora_bias": "biases",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trained tokens",
    "target_parameters": "LoRA on fused experts",
    "fan_in_fan_out": "transposed weights",
}
# PEFT subtracts such an adapter's starting point from the base's weights.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_LARGEST_FLOAT16 = 65504


class Factors(NamedTuple):
    """A matrix gains `scale * up @ down`."""

    down: StoredTensor
    up: StoredTensor
    scale: float

    @property
    def rank(self) -> int:
        return self.down.shape[0]


@dataclass(frozen=True)
class Adapter:
    name: str
    factors: Mapping[str, Factors]
    """By the canonical name of the matrix."""
    files: tuple[ModelFile, ...]
    changes_tower: bool
    """Those factors are left out."""

    @cached_property
    def identity(self) -> bytes:
        """It changes whenever the numbers could."""
        return sha256(repr([(str(file.path.absolute()), file.stamp) for file in self.files]).encode()).digest()

    @property
    def rank(self) -> int:
        return max(each.rank for each in self.factors.values())

    def read(self, matrix: str) -> tuple[np.ndarray, np.ndarray]:
        """The two factors, of which the second has the scale."""
        down, up, scale = self.factors[matrix]
        values = down.read_values(), up.read_values() * np.float32(scale)
        if not all((np.abs(each) <= _LARGEST_FLOAT16).all() for each in values):
            raise CheckpointError(
                f"The adapter {self.name} has weights for {matrix} that are NaN, infinite or huge. "
                "Its training may have diverged; use an earlier checkpoint of it."
            )
        return values

    def in_memory(self) -> "Adapter":
        """The same adapter, which never reads its files again."""

        def held(values: np.ndarray) -> StoredTensor:
            return computed_tensor(values.shape, _WEIGHTS, lambda: values)

        pairs = {matrix: self.read(matrix) for matrix in self.factors}
        return replace(self, factors={name: Factors(held(down), held(up), 1.0) for name, (down, up) in pairs.items()})


def open_adapter(path: str, names: SafetensorsNames, config: Mapping[str, Any], download_dir: str | None) -> Adapter:
    """`names` and `config` are the base's. An adapter is small, so one on the hub is downloaded at once."""

    def read(location: Location) -> Adapter:
        if location.chosen not in (None, ADAPTER_CONFIG, _WEIGHTS):
            raise CheckpointError(f"{path} is not an adapter as PEFT saves it. Name the folder of {ADAPTER_CONFIG}.")
        return read_adapter(location.folder, names, config)

    return open_located(path, None, download_dir, read, lambda *_: True)


def base_of(folder: Folder) -> str:
    base = _read_settings(folder).get("base_model_name_or_path")
    if not isinstance(base, str) or not base.strip():
        raise CheckpointError(
            f"The adapter {folder.name} does not say what its base is. "
            f"Name the base as the model, with --lora-modules NAME={folder.name}."
        )
    return base


def read_adapter(folder: Folder, names: SafetensorsNames, config: Mapping[str, Any]) -> Adapter:
    settings = _read_settings(folder)
    if (file := folder.files.get(_WEIGHTS)) is None:
        why = (
            "only in PyTorch's pickle format, which can run code" if "adapter_model.bin" in folder.files else "nowhere"
        )
        raise CheckpointError(f"The adapter {folder.name} has its weights {why}. It needs {_WEIGHTS}.")
    fetch_files([file])
    if (header := read_header(file)).missing_bytes:
        raise CheckpointError(f"{file.path} lacks its last {header.missing_bytes:,} bytes. Copy or download it again.")

    modules: dict[str, dict[str, StoredTensor]] = {}
    for array in header.arrays:
        if not (match := _FACTOR.fullmatch(array.name)):
            _refuse(folder, f"holds {array.name:.200}, which is no factor of a projection")
        modules.setdefault(match[1], {})[match[2]] = describe_dense(array)

    factors: dict[str, Factors] = {}
    changes_tower = False
    for module, pair in modules.items():
        name = names.canonical_name(f"{module}.weight")
        if any(re.search(pattern, name) for pattern in names.ignored):
            changes_tower = True
            continue
        shapes = [pair[letter].shape for letter in "AB" if letter in pair]
        if list(map(len, shapes)) != [2, 2] or not 0 < shapes[0][0] == shapes[1][1]:
            _refuse(folder, f"has no matching pair of factors for {module:.200}")
        scale = _scale(folder, settings, module, rank=shapes[0][0])
        factors |= {own: Factors(pair["A"], up, scale) for own, up in names.restore(name, pair["B"], config).items()}
    if not factors:
        _refuse(folder, "changes nothing in the language model")
    return Adapter(folder.name, factors, (folder.files[ADAPTER_CONFIG], file), changes_tower)


def _read_settings(folder: Folder) -> dict[str, Any]:
    if ADAPTER_CONFIG not in folder.files:
        raise CheckpointError(f"{folder.name} has no {ADAPTER_CONFIG}. Name the folder that PEFT saved an adapter in.")
    settings = read_json(folder.files[ADAPTER_CONFIG])
    if str(kind := settings.get("peft_type", "LORA")).upper() != "LORA":
        _refuse(folder, f"is of the kind {kind!s:.40}, and not LoRA")
    for key, noun in _OTHER_KINDS.items():
        if settings.get(key):
            _refuse(folder, f"uses {noun} ({key})")
    if str(start := settings.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        _refuse(folder, f"changes the base's own weights (init_lora_weights is {start!s:.40})")
    return settings


def _scale(folder: Folder, settings: Mapping[str, Any], module: str, rank: int) -> float:
    patterns, alpha = settings.get("alpha_pattern") or {}, settings.get("lora_alpha", 8)
    if isinstance(patterns, Mapping):
        alpha = next((own for key, own in patterns.items() if compiled(rf"(.*\.)?({key})$")(module)), alpha)
    if not isinstance(patterns, Mapping) or type(alpha) not in (int, float) or not abs(alpha) <= _LARGEST_FLOAT16:
        raise CheckpointError(f"lora_alpha and alpha_pattern in {folder.name}'s {ADAPTER_CONFIG} must give numbers.")
    return alpha / (rank**0.5 if settings.get("use_rslora") else rank)


def _refuse(folder: Folder, problem: str) -> NoReturn:
    raise CheckpointError(f"The adapter {folder.name} {problem}, so jaxinfer cannot apply it. {_MERGE}")
