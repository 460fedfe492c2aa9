"""`-q Q4_K_M` from a config alone, against what llama.cpp's converter and quantizer make."""

import json
import shutil
from pathlib import Path

import pytest

import jaxinfer
from jaxinfer.cli.main import main
from jaxinfer.errors import UsageError
from jaxinfer.formats.gguf.parts import with_tag_in_name
from jaxinfer.models.checkpoints import describe_model, open_checkpoint
from jaxinfer.models.gguf_estimates import as_ggufs
from jaxinfer.options import GGUF_TYPES, EngineOptions
from tests.formats.folders import fixture
from tests.marks import slow_but

ROOT = Path(__file__).parents[2]
SIZES = json.loads((ROOT / "tests/data/gguf_sizes/sizes.json").read_text())
SMOLLM2 = "tests/data/gguf_sizes/smollm2-135m"
QUICK = (SMOLLM2, "checkpoints/tinyllama-1.1b-chat", "checkpoints/mixtral-8x22b")


def described(model, **options):
    return describe_model(open_checkpoint(model, EngineOptions.parse(**options)), EngineOptions())


@pytest.mark.parametrize("folder", slow_but(SIZES, *QUICK))
def test_every_type_has_the_size_that_the_quantizer_gives(folder):
    model, expected = described(ROOT / folder), SIZES[folder]["tensor_bytes"]
    assert expected.keys() == GGUF_TYPES.keys()
    made = [name for name in expected if expected[name]]
    errors = {}
    for name, (_, estimate) in zip(made, as_ggufs(model, made), strict=True):
        counted = (t for key, t in estimate.tensors.items() if SIZES[folder]["has_mtp"] or not key.startswith("mtp."))
        errors[name] = sum(tensor.stored_bytes for tensor in counted) / expected[name] - 1
    assert errors == pytest.approx(dict.fromkeys(made, 0), abs=0.005)
    for name in expected.keys() - made:
        with pytest.raises(UsageError, match=f"llama.cpp cannot make this model in {name}"):
            next(as_ggufs(model, [name]))


@pytest.mark.parametrize(
    ("name", "file_type"), [("gguf-command-r-q4_k_m", "Q4_K_M"), ("gguf-mixtral-iq3_xs-split5", "IQ3_XS")]
)
def test_each_tensor_has_the_type_that_it_has_in_a_real_file(name, file_type):
    real = described(fixture(name))
    _, estimate = next(as_ggufs(real, [file_type]))
    assert {key: (each.encoding, each.stored_bytes) for key, each in estimate.tensors.items()} == {
        key: (each.encoding, each.stored_bytes) for key, each in real.checkpoint.tensors.items()
    }


def test_the_plan_names_the_type_and_the_download():
    plan = jaxinfer.plan(ROOT / SMOLLM2, quantization="q4_k", gpus="3060").to_json()
    assert plan["quantization"] == "Q4_K_M"
    assert 1 < plan["download_bytes"] / SIZES[SMOLLM2]["tensor_bytes"]["Q4_K_M"] < 1.02
    assert any("Fetch smollm2-135m-Q4_K_M.gguf" in note for note in plan["notes"])


@pytest.mark.parametrize("command", [["generate", "-p", "Hi"], ["chat"], ["bench"], ["serve", "--port", "0"]])
def test_other_commands_name_the_file_to_fetch(command, capsys):
    assert main([command[0], str(ROOT / SMOLLM2), "-q", "Q5_K_M", *command[1:]]) == 2
    assert "Fetch smollm2-135m-Q5_K_M.gguf" in capsys.readouterr().err.splitlines()[-1]


def test_dummy_weights_have_the_estimated_encodings():
    options = EngineOptions.parse(quantization="Q4_K_M", load_format="dummy")
    checkpoint = describe_model(open_checkpoint(ROOT / SMOLLM2, options), options).checkpoint
    assert (checkpoint.missing_weights, checkpoint.download_bytes) == (None, 0)
    rows = checkpoint.tensors["model.layers.0.mlp.down_proj.weight"].read_rows(0, 64)
    assert (rows.encoding.bits, rows.encoding.group_size) == (6, 256)


def test_a_file_of_that_type_is_used_as_it_is(tmp_path):
    source = next(fixture("gguf-command-r-q4_k_m").glob("*.gguf"))
    for name in ("model.gguf", "model-Q4_K_M.gguf", "model-Q8_0.gguf"):
        shutil.copyfile(source, tmp_path / name)
    options = EngineOptions.parse(quantization="Q4_K_M")
    for model, file in ((tmp_path, "model-Q4_K_M.gguf"), (tmp_path / "model.gguf", "model.gguf")):
        checkpoint = open_checkpoint(model, options)
        assert ([each.name for each in checkpoint.files], checkpoint.missing_weights) == ([file], None)
    assert "Fetch model-Q4_K_M.gguf" in open_checkpoint(tmp_path / "model-Q8_0.gguf", options).missing_weights


@pytest.mark.parametrize(
    "name", ["Qwen3-8B", "Qwen3-8B-GGUF:Q8_0", "Qwen3-8B.f16.gguf", "Qwen3-8B-Q8_0-00001-of-00002.gguf"]
)
def test_the_file_to_fetch_is_named_after_the_model(name):
    assert with_tag_in_name(name, "Q6_K") == "Qwen3-8B-Q6_K.gguf"


def test_an_unknown_type_is_refused_with_the_known_ones():
    with pytest.raises(UsageError, match=r"a type of GGUF \(F32, .*Q4_K_M.*not 'Q4_K_XXL'"):
        EngineOptions.parse(quantization="Q4_K_XXL")
