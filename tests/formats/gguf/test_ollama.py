"""Files that Ollama's converter wrote must give the model that their source in safetensors gives."""

import json
import re

import numpy as np
import pytest
from flax import nnx

from jaxinfer.errors import CheckpointError
from jaxinfer.models.checkpoints import describe_model, open_checkpoint
from jaxinfer.options import EngineOptions
from tests.data.ollama.make import HEADERS, HERE, WHOLE, source_of
from tests.formats.gguf.fixtures import ARCHITECTURES, logprobs_of, open_path, rewrite, tokenizer_at


def maths_of(description):
    """The modules with all their settings, to the five digits that are safe in a file's float32."""
    settings = {
        (path, name): re.sub(r" at 0x\w+", "", repr(value))
        for path, module in nnx.iter_modules(description.decoder)
        for name, value in vars(module).items()
        if not name.startswith("_pytree") and not isinstance(value, nnx.Module | nnx.Variable)
    }
    return {key: re.sub(r"\d+\.\d+", lambda number: f"{float(number[0]):.5g}", text) for key, text in settings.items()}


@pytest.mark.parametrize("name", WHOLE + HEADERS)
def test_a_file_holds_the_model_that_was_converted(tmp_path, name):
    folder, config = source_of(name)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    options, with_mtp = EngineOptions(), name.startswith("qwen")
    source, converted = (
        describe_model(open_checkpoint(path, options), options, with_mtp=with_mtp)
        for path in (tmp_path, HERE / f"{name}.gguf")
    )

    assert maths_of(converted) == maths_of(source)
    assert not [note for note in converted.checkpoint.notes if "not used" in note]
    assert converted.checkpoint.tensors.keys() == source.checkpoint.tensors.keys()
    for key, tensor in converted.checkpoint.tensors.items() if name in WHOLE else ():
        if (original := source.checkpoint.tensors[key]).encoding.kind == "dense":
            np.testing.assert_allclose(tensor.read_values(), original.read_values(), atol=1e-6, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss-mxfp4", "mistral3", "qwen3_next"])
def test_a_file_matches_the_original_in_transformers(name):
    expected = json.loads((source_of(name)[0] / "expected.json").read_text())
    logprobs = logprobs_of(HERE / f"{name}.gguf", expected["ids"][:60])
    np.testing.assert_allclose(logprobs, expected["logprobs"][:59], atol=0.01)


def test_gemma_3_with_nested_rope_keys_and_a_vision_tower_is_the_same_model(tmp_path):
    source = ARCHITECTURES / "gemma3.gguf"
    keys = {"gemma3.rope.freq_base": None, "gemma3.rope.freq_base_swa": None}
    keys |= {"gemma3.rope.global.freq_base": 1e6, "gemma3.rope.local.freq_base": 1e4}
    tower = {"v.patch_embedding.weight": (np.ones((4, 32), np.float32), None)}
    copy = open_path(rewrite(source, tmp_path / "a.gguf", keys, lambda tensors: tensors | tower))
    assert (copy.config, copy.tensors.keys()) == (open_path(source).config, open_path(source).tensors.keys())
    assert "inside this GGUF is not read" in copy.notes[0]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("rope.freq_base", "rope.theta"), ("attention.layer_norm_rms_epsilon", "attention.rms_norm_eps")],
)
def test_no_default_stands_in_for_a_key_that_is_spelled_in_an_unknown_way(tmp_path, ours, theirs):
    path = rewrite(ARCHITECTURES / "mistral.gguf", tmp_path / "a.gguf", {f"llama.{ours}": None, f"llama.{theirs}": 5.0})
    with pytest.raises(CheckpointError, match=f"llama.{theirs} is a key that jaxinfer does not know"):
        open_path(path)


def test_a_key_that_is_not_read_is_named(tmp_path):
    path = rewrite(ARCHITECTURES / "mistral.gguf", tmp_path / "a.gguf", {"llama.attention.clamp_kqv": 8.0})
    assert open_path(path).notes == ("These keys of the GGUF are not used: llama.attention.clamp_kqv.",)


def test_every_end_token_in_the_list_ends_a_reply_and_gemma_adds_no_space(tmp_path):
    keys = {"tokenizer.ggml.eos_token_ids": [2, 7, 9], "tokenizer.ggml.add_space_prefix": None}
    tokenizer = tokenizer_at(rewrite(ARCHITECTURES / "gemma3.gguf", tmp_path / "a.gguf", keys))
    assert tokenizer.eos_token_ids == {2, 7, 9}
    assert tokenizer.encode("the end") == tokenizer_at(ARCHITECTURES / "gemma3.gguf").encode("the end")


@pytest.mark.parametrize("key", ["padding", "bos", "unknown"])
def test_an_ordinary_token_that_a_key_names_is_printed(tmp_path, key):
    keys = {f"tokenizer.ggml.{key}_token_id": 0}
    tokenizer = tokenizer_at(rewrite(ARCHITECTURES / "qwen3.gguf", tmp_path / "a.gguf", keys))
    assert tokenizer.decode([0, tokenizer.eos_token_id], skip_special_tokens=True) == "!"
