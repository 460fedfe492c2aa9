"""Reads `config.json` and the files that complete it."""

from collections.abc import Mapping
from typing import Any

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.files import Folder
from jaxinfer.formats.json_files import read_json

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"


def read_config(folder: Folder) -> dict[str, Any]:
    """The settings of a quantized model end up under `quantization_config`, wherever its maker put them."""
    config = read_json(folder.files[CONFIG_FILE])
    if settings := _read_quantization_config(folder, config):
        config["quantization_config"] = settings
    return config


def _read_quantization_config(folder: Folder, config: Mapping[str, Any]) -> dict[str, Any]:
    inline = (
        config.get("quantization_config")
        or config.get("compression_config")
        or text_config(config).get("quantization_config")
        or {}
    )
    if not isinstance(inline, dict):
        raise CheckpointError(f"`quantization_config` in {folder.name}'s {CONFIG_FILE} should be a JSON object.")
    # Before transformers read these formats, AutoGPTQ and AutoAWQ wrote files of their own.
    if (file := folder.files.get("quantize_config.json")) and inline.get("quant_method", "gptq") == "gptq":
        return {"quant_method": "gptq"} | read_json(file) | inline
    if (file := folder.files.get("quant_config.json")) and not inline:
        old = read_json(file)
        return {"quant_method": "awq", "bits": old.get("w_bit"), "group_size": old.get("q_group_size")} | old
    return inline


def read_generation_config(folder: Folder, config: Mapping[str, Any]) -> dict[str, Any]:
    """`eos_token_id` becomes a list of every id that either file gives."""
    file = folder.files.get(GENERATION_CONFIG_FILE)
    generation = read_json(file) if file else {}
    eos_ids = []
    for source in (generation, config, text_config(config)):
        given = source.get("eos_token_id")
        for token_id in given if isinstance(given, list) else [given]:
            if type(token_id) is int:
                eos_ids.append(token_id)
            elif token_id is not None:
                raise CheckpointError(f"`eos_token_id` of {folder.name} should be token ids, not {str(given)[:80]!r}.")
    return generation | {"eos_token_id": [token_id for token_id in dict.fromkeys(eos_ids) if token_id >= 0]}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config["text_config"] if isinstance(config.get("text_config"), dict) else {}
