"""What is particular to the files and configs of Qwen3.5 and Qwen3-Next."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxinfer.cli.main import main
from jaxinfer.errors import CheckpointError
from jaxinfer.formats.transforms import quantized
from tests.formats.gguf import fixtures as gguf_files
from tests.models.test_architectures import describe, with_config
from tests.planner.shapes import kinds_in, machine, planned
from tests.scoring import ARCHITECTURES, assert_matches_transformers, expected, running, score

QUANTIZED_GGUF = gguf_files.quantized_fixture("gguf-qwen35-q4_k_m")
FILES = {
    "qwen3_next": (ARCHITECTURES / "qwen3_next", ARCHITECTURES / "qwen3_next/expected.json"),
    "q4_k_m": (QUANTIZED_GGUF, QUANTIZED_GGUF / "expected.json"),
    **{
        name: (gguf_files.ARCHITECTURES / f"{name}.gguf", gguf_files.ARCHITECTURES / f"{name}.json")
        for name in ("qwen35", "qwen35moe", "qwen3next")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_converted_copy_matches_on_two_devices(name, tmp_path):
    model, case = FILES[name]
    assert main(["convert", str(model), str(tmp_path / "out")]) == 0
    assert_matches_transformers(
        tmp_path / "out",
        json.loads(case.read_text()),
        tensor_parallel_size=2,
        max_model_len=64 if name != "qwen3_next" else 72,
        step_tokens=40,
    )


@pytest.mark.slow
def test_more_devices_than_key_heads_match():
    assert_matches_transformers(ARCHITECTURES / "qwen3_5", expected("qwen3_5"), tensor_parallel_size=4)


def test_reordered_value_heads_cost_a_quantized_output_projection_no_permutation():
    encoding = describe(QUANTIZED_GGUF).checkpoint.tensors["model.layers.0.linear_attn.out_proj.weight"].encoding
    assert (encoding.bits, encoding.group_size, encoding.permuted) == (4, 32, False)


def gptq_with_act_order(weight, random):
    """The arrays of a matrix rounded to 4 bits in scattered groups of 32, and the matrix that they stand for."""
    outputs, inputs = weight.shape
    groups = random.permutation(inputs).astype(np.int32) // 32
    scales = np.stack([abs(weight[:, groups == group]).max(axis=1) / 7 for group in range(inputs // 32)])
    codes = np.rint(weight.T.astype(np.float32) / scales[groups]) + 8
    words = (codes.astype(np.uint32).reshape(-1, 8, outputs) << 4 * np.arange(8, dtype=np.uint32)[:, None]).sum(axis=1)
    arrays = {
        "qweight": words.astype(np.uint32).view(np.int32),
        "qzeros": np.full((len(scales), outputs // 8), 0x77777777, np.int32),
        "scales": scales,
        "g_idx": groups,
        "bias": np.zeros(outputs, np.float16),
    }
    return arrays, ((codes - 8) * scales[groups]).T


@pytest.mark.slow
@pytest.mark.parametrize(("name", "devices"), [("qwen3_next", 1), ("qwen3_5_text", 2)])
def test_gptq_with_act_order_gives_what_its_weights_do_as_plain_numbers(name, devices, tmp_path):
    endings = "qkvz.weight", "qkv.weight", "_z.weight", "out_proj.weight", "q_proj.weight"
    assert_gptq_matches_plain_numbers(name, endings, devices, tmp_path)


def assert_gptq_matches_plain_numbers(name, endings, devices, tmp_path):
    random, source = np.random.default_rng(0), load_file(ARCHITECTURES / name / "model.safetensors")
    plain, packed = dict(source), dict(source)
    for key in sorted(source):
        if key.endswith(endings):
            arrays, plain[key] = gptq_with_act_order(packed.pop(key), random)
            packed |= {key.removesuffix("weight") + part: array for part, array in arrays.items()}

    def scores(tensors, folder, **changes):
        folder.mkdir()
        with_config(folder, name, **changes)
        save_file({key: np.ascontiguousarray(array) for key, array in tensors.items()}, folder / "model.safetensors")
        with running(folder, tensor_parallel_size=devices) as runner:
            return score(runner, expected(name)["ids"])

    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": True}
    from_gptq = scores(packed, tmp_path / "gptq", quantization_config=gptq)
    np.testing.assert_allclose(from_gptq, scores(plain, tmp_path / "plain"), rtol=0, atol=0.01)


def test_quantizing_while_loading_leaves_the_gates_alone_and_no_mtp_tensor_is_loaded():
    tensors = quantized(describe(ARCHITECTURES / "qwen3_next").checkpoint, "int4").tensors
    plain = {name.split(".")[-2] for name, t in tensors.items() if len(t.shape) == 2 and t.encoding.kind == "dense"}
    assert plain == {"in_proj_a", "in_proj_b", "gate", "shared_expert_gate"}
    assert not any("mtp" in name for name in tensors)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'.*silu"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate is False"),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "sliding_attention"]}, "layer_types is .*2 of"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, r"linear_num_key_heads is 4.*\(6\)"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 4}, r"conv1d\.weight .* the config calls for \[144, 1, 4\]"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen3_next", {"linear_value_head_dim": 8}, r"in_proj_qkvz\.weight .* calls for 128 outputs"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(name, changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        describe(with_config(tmp_path, name, **changes))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"qwen35.ssm.inner_size": 96}, r"blk\.0\.\w+\.weight .* calls for \d+ (in|out)puts"),
        ({"qwen35.nextn_predict_layers": 3}, "nextn_predict_layers is 3"),
        ({"prism.hadamard.version": 1}, "prism.hadamard"),
    ],
)
def test_a_gguf_that_cannot_be_honoured_is_refused_by_name(keys, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        describe(gguf_files.rewrite(FILES["qwen35"][0], tmp_path / "model.gguf", keys))


def test_a_wrapper_takes_its_sampling_defaults_and_every_end_token(tmp_path):
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    shutil.copytree(ARCHITECTURES / "qwen3_5", tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults | {"eos_token_id": [7]}))
    assert describe(tmp_path).checkpoint.generation_config == defaults | {"eos_token_id": [7, 2]}


def test_a_shared_expert_stays_on_a_card_that_the_routed_ones_have_left():
    plan = planned("qwen3.6-35b-a3b", machine("3090", ram_gib=128))
    assert plan.fits
    assert kinds_in(plan, "host", "disk") == {"embedding", "experts"}
