"""Real models for tests."""

from functools import cache
from pathlib import Path

import pytest


@cache
def _snapshot(repository, *more_files):
    from huggingface_hub import snapshot_download

    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json", "special_tokens_map.json"]
    for local_files_only in (True, False):
        try:
            folder = Path(
                snapshot_download(repository, allow_patterns=[*files, *more_files], local_files_only=local_files_only)
            )
        except Exception as error:
            reason = f"{repository} is not cached and cannot be downloaded: {type(error).__name__}"
        else:
            if all((folder / name).exists() for name in ("config.json", "model.safetensors", "tokenizer.json")):
                return folder
            reason = f"{repository} is incomplete"
    return reason


def real_model(size="135M"):
    return real_repository(f"HuggingFaceTB/SmolLM2-{size}-Instruct")


def real_repository(name, *more_files):
    """Its folder. Skips the test where it cannot be had."""
    found = _snapshot(name, *more_files)
    if isinstance(found, str):
        pytest.skip(found)
    return found
