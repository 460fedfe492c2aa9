"""Decides which of a folder's files hold the weights."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.files import Folder, ModelFile
from jaxinfer.formats.json_files import read_json

SINGLE_FILE = "model.safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
NUMBERED_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{1,6})-of-(?P<count>\d{1,5})\.safetensors")
NOT_A_MODEL = re.compile(r"adapter_model|cal_data|hidden_states|optimizer")
"""Safetensors that training and calibration leave beside a model."""


@dataclass(frozen=True)
class Shards:
    files: list[ModelFile]
    absent: list[str]
    listed_bytes: int | None = None
    """The tensors' bytes, according to the index."""
    notes: tuple[str, ...] = ()


def find_shards(folder: Folder, chosen: str | None = None) -> Shards:
    """In transformers' order: `model.safetensors`, then the index. `chosen` is a file that the user named."""
    if chosen is None and SINGLE_FILE in folder.files:
        return Shards([folder.files[SINGLE_FILE]], [])
    loose = [chosen] if chosen else [name for name in sorted(folder.files) if _is_weight_file(name)]
    notes: tuple[str, ...] = ()
    if index := _find_index(folder):
        listed = _read_index(folder, index)
        names = {file.name for file in listed.files}
        if (chosen in names) if chosen else (names or not loose):
            return listed
        if not names:
            notes = (f"{index.name} is ignored, because none of the files that it lists exists.",)
    return _among(folder, _complete_set(folder, loose), notes=notes)


def has_safetensors(folder: Folder) -> bool:
    return any(map(_is_weight_file, folder.files))


def explain_pickles(model_name: str, file_name: str) -> str:
    return (
        f"{model_name} has its weights only in PyTorch's pickle format ({file_name}), which can run code and is never "
        "read. Get a copy in safetensors, or make one with transformers: "
        "`AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(NEW_FOLDER)`."
    )


def pickled_weights(folder: Folder) -> list[str]:
    return [name for name in sorted(folder.files) if name.endswith(PICKLE_SUFFIXES) and "training_args" not in name]


def _is_weight_file(name: str) -> bool:
    return name.lower().endswith(".safetensors") and "/" not in name and not NOT_A_MODEL.match(name)


def _find_index(folder: Folder) -> ModelFile | None:
    indexes = folder.matching(lambda name: name.endswith(INDEX_SUFFIX) and "/" not in name)
    return folder.files.get("model" + INDEX_SUFFIX, indexes[0] if len(indexes) == 1 else None)


def _read_index(folder: Folder, file: ModelFile) -> Shards:
    index = read_json(file)
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f"{file.path} should have a `weight_map` from tensor names to file names.")
    paths = [PurePosixPath(name.replace("\\", "/")) for name in set(weight_map.values())]
    for path in paths:
        if path.is_absolute() or ".." in path.parts:
            raise CheckpointError(f"{file.path} names {str(path)[:200]!r}, which is outside the model's folder.")
    total = index["metadata"].get("total_size") if isinstance(index.get("metadata"), dict) else None
    return _among(folder, sorted(set(map(str, paths))), total if isinstance(total, int) else None)


def _complete_set(folder: Folder, names: list[str]) -> list[str]:
    """Without an index, the names must be one file or the numbered shards of one model, some of which may be absent."""
    sets: dict[tuple[str, str], str] = {}
    for name in names:
        match = NUMBERED_SHARD.fullmatch(name)
        sets.setdefault((match["stem"], match["count"]) if match else (name, ""), name)
    if len(sets) > 1:
        raise CheckpointError(
            f"{folder.name} holds several models and no index: {', '.join(sets.values())}. Name the file to use."
        )
    if not names or not (match := NUMBERED_SHARD.fullmatch(names[0])):
        return names

    def shard(number: int) -> str:
        return f"{match['stem']}-{number:0{len(match['number'])}}-of-{match['count']}.safetensors"

    count = int(match["count"])
    if shard(0) in folder.files:  # Some tools count from zero, and of those some give the last number, not the count.
        return [shard(number) for number in range(count + (shard(count) in folder.files))]
    return [shard(number) for number in range(1, count + 1)]


def _among(folder: Folder, names: list[str], listed_bytes: int | None = None, notes: tuple[str, ...] = ()) -> Shards:
    files = [folder.files[name] for name in names if name in folder.files]
    return Shards(files, [name for name in names if name not in folder.files], listed_bytes, notes)
