"""Folders and configs as other tools leave them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxinfer import load_tokenizer
from jaxinfer.errors import CheckpointError
from jaxinfer.models.additions import describe_stored
from jaxinfer.models.checkpoints import describe_model
from jaxinfer.options import EngineOptions
from tests.formats.folders import opened
from tests.formats.gguf.fixtures import ARCHITECTURES
from tests.formats.gguf.test_ollama import maths_of
from tests.tiny import TINY, write_tiny_model


def described(model):
    return describe_model(opened(model), EngineOptions())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_folder_of_lm_studios_has_a_projector_and_perhaps_several_quantizations(tmp_path):
    (folder := tmp_path / "publisher/Tiny-GGUF").mkdir(parents=True)
    shutil.copy(ARCHITECTURES / "gemma3.gguf", folder / "Tiny-Q4_K_M.gguf")
    for name in ("mmproj-model-f16.gguf", "downloading_Tiny-Q6_K.gguf.part"):
        (folder / name).write_bytes(b"GGUF")
    assert opened(folder).files[0].name == "Tiny-Q4_K_M.gguf"
    assert "mmproj-model-f16.gguf" in describe_stored(opened(folder), EngineOptions()).why_no_tower
    with pytest.raises(CheckpointError, match=f"Name one of the folders in it:\n  {folder}"):
        opened(tmp_path)

    shutil.copy(ARCHITECTURES / "gemma3.gguf", folder / "Tiny-F16.gguf")
    assert opened(f"{folder}:f16").files[0].name == "Tiny-F16.gguf"
    with pytest.raises(CheckpointError, match="2 different GGUF models"):
        opened(folder)


@pytest.mark.parametrize(
    ("asked", "before", "after"),
    [({}, [], []), ({"add_bos_token": True}, [0], []), ({"add_bos_token": True, "add_eos_token": True}, [0], [1])],
)
def test_the_tokenizers_config_may_ask_for_ends_that_its_post_processor_lacks(tmp_path, asked, before, after):
    edit_json(write_tiny_model(tmp_path) / "tokenizer_config.json", **asked)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("Hi") == before + tokenizer.encode("Hi", add_special_tokens=False) + after
    assert tokenizer.encode_chat([{"role": "user", "content": "Hi"}]).count(0) == 1


def test_an_ordinary_token_that_pads_is_printed(tmp_path):
    edit_json(write_tiny_model(tmp_path) / "tokenizer_config.json", pad_token="!")
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.encode("<s>Hi!</s>"), skip_special_tokens=True) == "Hi!"


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_a_tied_model_may_hold_only_its_head(tmp_path, model_type):
    file = write_tiny_model(tmp_path, model_type, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(file)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, file)
    model = described(tmp_path)
    assert model.config.tied_head
    np.testing.assert_array_equal(
        model.checkpoint.tensors["model.embed_tokens.weight"].read_values(), tensors["lm_head.weight"]
    )


def test_an_adapter_beside_the_weights_is_said_not_to_be_applied(tmp_path):
    (write_tiny_model(tmp_path) / "adapter_config.json").write_text("{}")
    assert "is not applied, so this is the base model" in opened(tmp_path).notes[0]


LINEAR = {"rope_type": "linear", "factor": 4.0}
BY_KIND = {"full_attention": LINEAR | {"rope_theta": 500.0}, "sliding_attention": {"rope_theta": 50.0}}
LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}


@pytest.mark.parametrize(
    ("model_type", "usual", "other"),
    [
        ("llama", {"rms_norm_eps": 0.01}, {"norm_eps": 0.01}),
        (
            "llama",
            {"rope_theta": 5.0, "rope_scaling": LINEAR},
            {"rope_parameters": {"rope_theta": 5.0}, "rope_scaling": LINEAR},
        ),
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 3}, {"num_experts": 4, "experts_per_token": 3}),
        ("gemma3_text", {"sliding_window_pattern": 2}, {"_sliding_window_pattern": 2}),
        ("gemma3_text", LAYERS | {"rope_parameters": BY_KIND}, LAYERS | {"rope_scaling": BY_KIND}),
        ("gemma3_text", LAYERS | {"rope_scaling": LINEAR}, LAYERS | {"rope_parameters": LINEAR}),
    ],
)
def test_no_default_stands_in_for_a_field_under_another_name(tmp_path, model_type, usual, other):
    def maths(fields):
        (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": model_type} | fields))
        return maths_of(described(tmp_path))

    assert maths(other) == maths(usual) != maths({})


@pytest.mark.parametrize(("model_type", "rope"), [("llama", BY_KIND), ("gemma4_text", LINEAR)])
def test_rope_in_a_form_that_the_architecture_lacks_is_refused(tmp_path, model_type, rope):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": model_type, "rope_parameters": rope}))
    with pytest.raises(CheckpointError, match="rope_parameters"):
        described(tmp_path)
