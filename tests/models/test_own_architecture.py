"""The architecture in `odd.py` loads from every format and runs everywhere, with no edit to the package."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxinfer
from jaxinfer.errors import CheckpointError, UsageError
from jaxinfer.formats.converted import write_converted
from jaxinfer.models.architectures import ARCHITECTURES
from jaxinfer.models.checkpoints import describe_model
from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import plan_with
from tests.formats.folders import matrix, noise, opened
from tests.models import plain
from tests.models.odd import EXPERT_SIZE, EXPERTS, GGUF_NAMES, ODD
from tests.models.plain import TEXT, TOLERANCE, assert_generates_as, loaded
from tests.scoring import options_for

WIDTH = 64
# An even split in two would part the middle layers, which share a cache.
HEAD_SIZES, CACHE_OWNERS, EXPERT_LAYERS = [16, 32, 32, 16], [0, 1, 1, 3], (0, 3)
CONFIG = {
    "model_type": "odd",
    "vocab_size": 300,
    "hidden_size": WIDTH,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_sizes": HEAD_SIZES,
    "cache_owners": CACHE_OWNERS,
    "max_position_embeddings": 128,
    "tie_word_embeddings": True,
}
PROJECTIONS = {"gate": (EXPERT_SIZE, WIDTH), "up": (EXPERT_SIZE, WIDTH), "down": (WIDTH, EXPERT_SIZE)}


def layer_shapes(layer):
    size = HEAD_SIZES[layer]
    shapes = {"first": (WIDTH,), "mix.q_proj": (4 * size, WIDTH), "mix.o_proj": (WIDTH, 4 * size)}
    if CACHE_OWNERS[layer] == layer:
        shapes |= {"mix.k_proj": (2 * size, WIDTH), "mix.v_proj": (2 * size, WIDTH)}
    if layer in EXPERT_LAYERS:
        shapes |= {"second": (WIDTH,), "ffn.gate": (EXPERTS, WIDTH)}
        shapes |= {f"ffn.experts.{e}.{name}_proj": shape for e in range(EXPERTS) for name, shape in PROJECTIONS.items()}
    return shapes


SHAPES = {"words": (300, WIDTH), "scores": (300, WIDTH), "last": (WIDTH,)} | {
    f"tower.{layer}.{name}": shape for layer in range(4) for name, shape in layer_shapes(layer).items()
}
WEIGHTS = {
    f"{scope}.weight": noise(*shape, dtype=np.float32, seed=seed) / 8 + np.float32(len(shape) == 1)
    for seed, (scope, shape) in enumerate(SHAPES.items())
}


def forward(ids):
    fast = WEIGHTS["words.weight"][ids].astype(float)
    slow, caches = -fast, {}
    for layer, (size, owner) in enumerate(zip(HEAD_SIZES, CACHE_OWNERS, strict=True)):
        scope = f"tower.{layer}"
        x = plain.normed(fast, WEIGHTS[f"{scope}.first.weight"])
        update, caches[layer] = plain.attention(WEIGHTS, f"{scope}.mix", x, size, caches.get(owner))
        fast, slow = fast + update, (slow + fast) / 2
        if layer in EXPERT_LAYERS:
            x = plain.normed(slow, WEIGHTS[f"{scope}.second.weight"])
            shares = np.exp(plain.log_softmax(x @ WEIGHTS[f"{scope}.ffn.gate.weight"].T))
            update = [
                own.max() * plain.gated_mlp(WEIGHTS, f"{scope}.ffn.experts.{own.argmax()}", row)
                for row, own in zip(x, shares, strict=True)
            ]
            fast, slow = fast + update, (slow + fast) / 2
    return plain.normed(fast + slow, WEIGHTS["last.weight"]) @ WEIGHTS["scores.weight"].T


@pytest.fixture(autouse=True)
def registered(monkeypatch, tmp_path):
    monkeypatch.setattr("jaxinfer.runtime.weights.store.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setitem(ARCHITECTURES, "odd", ODD)


def take_experts(weights, layer, name):
    return np.stack([weights.pop(f"tower.{layer}.ffn.experts.{e}.{name}_proj.weight") for e in range(EXPERTS)])


def write_safetensors(folder, without=None, **config):
    weights = {name: values for name, values in WEIGHTS.items() if name != without}
    for layer in EXPERT_LAYERS:
        stacks = [take_experts(weights, layer, name) for name in ("up", "gate")]
        weights[f"tower.{layer}.ffn.all"] = np.concatenate(stacks, axis=1)
    weights |= {"ears.weight": np.ones(3, np.int64), "mtp.norm.weight": noise(4)}
    save_file({f"backbone.{name}": values for name, values in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    return folder


def write_gguf(folder):
    weights, tensors = dict(WEIGHTS), {"blk.4.norm.weight": noise(4)}
    for layer in EXPERT_LAYERS:
        tensors |= {f"blk.{layer}.ffn_{name}_exps.weight": take_experts(weights, layer, name) for name in PROJECTIONS}
    for layer in range(4):
        tensors[f"blk.{layer}.shifted"] = weights.pop(f"tower.{layer}.first.weight") + 1
        tensors[f"blk.{layer}.attn_q.weight"] = weights.pop(f"tower.{layer}.mix.q_proj.weight")[::-1]
        tensors[f"blk.{layer}.attn_output.weight"] = weights.pop(f"tower.{layer}.mix.o_proj.weight")[:, ::-1]
    saved = {own.format(layer, 0): name.format(layer) for name, own in GGUF_NAMES.items() for layer in range(4)}
    tensors |= {f"{saved[name.removesuffix('.weight')]}.weight": values for name, values in weights.items()}

    writer = gguf.GGUFWriter(folder / "model.gguf", "odd-one")
    writer.add_block_count(5)
    writer.add_context_length(128)
    writer.add_embedding_length(WIDTH)
    writer.add_head_count([4, 4, 4, 4, 0])
    writer.add_head_count_kv([2, 2, 2, 2, 0])
    writer.add_array("odd-one.attention.key_length", [*HEAD_SIZES, 0])
    writer.add_array("odd-one.attention.cache_owner", [*CACHE_OWNERS, 4])
    writer.add_value_length(5)
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder


def write_converted_copy(folder):
    (folder / "source").mkdir()
    write_converted(described(write_safetensors(folder / "source")).checkpoint, folder / "out")
    return folder / "out"


def described(folder, **options):
    return describe_model(opened(folder), EngineOptions(**options))


@pytest.mark.parametrize("write", [write_safetensors, write_gguf, write_converted_copy])
def test_every_format_gives_the_architectures_own_tensors(tmp_path, write):
    tensors = described(write(tmp_path)).checkpoint.tensors
    assert tensors.keys() == WEIGHTS.keys()
    for name, tensor in tensors.items():
        values = matrix(tensor, 1) if len(tensor.shape) == 2 else tensor.read_values()[1:]
        np.testing.assert_allclose(values, WEIGHTS[name][1:], atol=1e-6, err_msg=name)


@pytest.mark.parametrize("write", [write_safetensors, write_gguf])
def test_optional_tensors_are_there_for_a_model_that_asks(tmp_path, write):
    assert "mtp.norm.weight" in opened(write(tmp_path)).tensors


@pytest.mark.parametrize(("without", "tied"), [(None, False), ("scores.weight", True)])
def test_a_head_in_the_file_is_used_whatever_it_is_called(tmp_path, without, tied):
    assert described(write_safetensors(tmp_path, without)).config.tied_head == tied


def test_roles_decide_how_a_tensor_is_quantized(tmp_path):
    tensors = described(write_safetensors(tmp_path), quantization="int4").checkpoint.tensors
    bits = {"words": 6, "scores": 6, "tower.0.mix.k_proj": 6, "tower.0.mix.q_proj": 4, "tower.0.ffn.gate": 0}
    assert {name: tensors[f"{name}.weight"].encoding.bits for name in bits} == bits


def test_an_estimate_leaves_the_head_in_16_bits_whatever_it_is_called(tmp_path):
    config = CONFIG | {"tie_word_embeddings": False, "quantization_config": {"quant_method": "awq", "group_size": 32}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = described(tmp_path).checkpoint.tensors
    assert [tensors[f"{name}.weight"].encoding.bits for name in ("words", "scores", "tower.0.mix.q_proj")] == [0, 0, 4]


def test_a_field_is_accepted_only_by_an_architecture_that_says_so(tmp_path):
    assert described(write_safetensors(tmp_path, clip_qkv=8)).config.fields.number("clip_qkv") == 8
    with pytest.raises(CheckpointError, match="alibi is True"):
        described(write_safetensors(tmp_path, alibi=True))
    with pytest.raises(CheckpointError, match="clip_qkv is 8"):
        ARCHITECTURES["llama"].read_config(CONFIG | {"clip_qkv": 8})


ARRANGEMENTS = {
    "one": {},
    "tp": {"tensor_parallel_size": 2},
    "pp": {"pipeline_parallel_size": 2},
    "host": {"tier": "host"},
    "disk": {"tier": "disk"},
    "streamed": {"tier": "host", "step_tokens": 29, "tensor_parallel_size": 2},
    "disk-pp": {"tier": "disk", "device_memory": "1GiB", "pipeline_parallel_size": 2},
}
QUICK = {(write_gguf, "tp"), (write_safetensors, "pp"), (write_safetensors, "disk")}


@pytest.mark.parametrize(
    ("write", "arrangement"),
    [
        pytest.param(write, arrangement, marks=() if (write, arrangement) in QUICK else pytest.mark.slow)
        for write in (write_safetensors, write_gguf)
        for arrangement in ARRANGEMENTS
    ],
)
def test_the_engine_agrees_with_numpy_in_chunks(tmp_path, write, arrangement):
    folder, options = write(tmp_path), ARRANGEMENTS[arrangement]
    with loaded(folder, options_for(**{"step_tokens": 13} | options)) as llm:
        layout = llm.plan.layout
        assert layout.tensor_parallel_size == options.get("tensor_parallel_size", 1)
        assert layout.placements[-2].group + 1 == options.get("pipeline_parallel_size", 1)
        assert {placement.tier for placement in layout.placements[1:-1]} == {options.get("tier", "device")}
        assert_generates_as(forward, llm)


@pytest.mark.slow
def test_the_module_agrees_with_numpy(tmp_path):
    logits = jaxinfer.load_model(write_safetensors(tmp_path), dtype="float32")(TEXT[:19])
    np.testing.assert_allclose(logits, forward(TEXT[:19]), rtol=0, atol=TOLERANCE)


def test_a_shared_cache_is_planned_once_and_each_has_its_layers_head_size(tmp_path):
    plan = plan_with(write_safetensors(tmp_path), options_for())
    caches = [each.nbytes for each in plan.layout.allocations if each.purpose == "cache"]
    keys_and_values, kv_heads, [pages] = 2, 2, plan.layout.page_counts
    assert caches == [pages * 16 * keys_and_values * kv_heads * size * 4 for size in (16, 32, 16)]


@pytest.mark.parametrize(("groups", "expected"), [(2, ([0, 0, 0, 1], [0, 1, 1, 1])), (3, ([0, 1, 1, 2],))])
def test_a_pipeline_does_not_part_layers_that_share_a_cache(tmp_path, groups, expected):
    layout = plan_with(write_safetensors(tmp_path), options_for(pipeline_parallel_size=groups)).layout
    assert [at.group for part, at in zip(layout.parts, layout.placements, strict=True) if part.states] in expected


def test_a_pipeline_that_would_have_to_part_them_is_refused(tmp_path):
    with pytest.raises(UsageError, match="-pp 4 asks for more stages"):
        plan_with(write_safetensors(tmp_path), options_for(pipeline_parallel_size=4))
