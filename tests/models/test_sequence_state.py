"""A block that keeps a running sum for each sequence runs everywhere, although only this file knows of it."""

import re
from functools import cache, partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxinfer
from jaxinfer import SamplingParams
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures import ARCHITECTURES
from jaxinfer.models.architectures.llama import pre_norm_decoder
from jaxinfer.models.attention import Attention
from jaxinfer.models.block import Block
from jaxinfer.models.feed_forward import gated_mlp
from jaxinfer.models.layers import Contract, Expand
from jaxinfer.models.rope import read_rope
from jaxinfer.models.state import SequenceState
from jaxinfer.models.weights import Axis, matrix
from jaxinfer.planner.api import plan_with
from tests.models import plain
from tests.models.plain import TEXT, TOLERANCE, assert_generates_as, loaded
from tests.scoring import options_for, with_least_memory
from tests.tiny import write_tiny_model

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"
SUMS = 100  # Two devices pad this to 64 each.


class RunningSum(Block):
    """Its bias makes the rows of padding count, unless they are kept from the state."""

    def __init__(self, config, scope):
        hidden, inner = Axis("hidden", config.hidden_size), Axis("inner", SUMS)
        self.up = Expand([matrix(f"{scope}.up", inner, hidden)], bias=True)
        self.down = Contract(matrix(f"{scope}.down", hidden, inner))
        self.state = SequenceState(scope, (inner,))

    def __call__(self, x, state, batch):
        values = self.up(x, batch.live_rows, jnp.float32)[0]
        so_far, state = batch.scan(lambda sums, row: (sums + row, sums + row), state, values)
        return self.down((so_far / 4).astype(x.dtype), batch.live_rows), state


class Both(Block):
    def __init__(self, config, scope):
        self.attention, self.sum = attention(config, scope), RunningSum(config, f"{scope}.sum")
        self.state, self.ropes = (self.attention.state, self.sum.state), self.attention.ropes

    def __call__(self, x, state, batch):
        (attended, pages), (summed, sums) = self.attention(x, state[0], batch), self.sum(x, state[1], batch)
        return attended + summed, (pages, sums)

    def needs(self, devices):
        return self.attention.needs(devices) + self.sum.needs(devices)


def attention(config, scope):
    return Attention(config, scope, read_rope(config))


@cache
def manuals_example():
    [source] = re.findall(r"```python\n([^`]*class RunningMaximum[^`]*)```", MANUAL.read_text())
    names = {}
    exec(source, names)
    return names["RunningMaximum"]


def build(config):
    mixers = {"attention": attention, "sum": RunningSum, "both": Both, "maximum": manuals_example()}
    return pre_norm_decoder(
        config,
        lambda scope, layer: mixers[config.fields.items("mixers")[layer]](config, scope),
        lambda scope, _: gated_mlp(config, scope),
    )


def forward(weights, mixers, ids):
    def mixed(mixer, scope, x):
        if mixer == "attention":
            return plain.attention(weights, scope, x, 16)[0]
        if mixer == "both":
            return mixed("attention", scope, x) + mixed("sum", f"{scope}.sum", x)
        values, down = x @ weights[f"{scope}.up.weight"].T, weights[f"{scope}.down.weight"].T
        if mixer == "maximum":
            return np.maximum.accumulate(values.clip(min=0)) @ down
        return np.cumsum(values + weights[f"{scope}.up.bias"], axis=0) / 4 @ down

    x = weights["model.embed_tokens.weight"][ids]
    for layer, mixer in enumerate(mixers):
        scope = f"model.layers.{layer}"
        x = x + mixed(mixer, f"{scope}.self_attn", plain.normed(x, weights[f"{scope}.input_layernorm.weight"]))
        normed = plain.normed(x, weights[f"{scope}.post_attention_layernorm.weight"])
        x = x + plain.gated_mlp(weights, f"{scope}.mlp", normed)
    return plain.normed(x, weights["model.norm.weight"]) @ weights["lm_head.weight"].T


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a model with these mixers, one for each layer, and gives its folder and its numpy forward pass."""
    monkeypatch.setitem(ARCHITECTURES, "summing", Architecture(build))
    monkeypatch.setattr("jaxinfer.runtime.weights.store.cache_folder", lambda: tmp_path / "cache")

    def write(*mixers):
        folder = write_tiny_model(tmp_path / "model", "summing", mixers=list(mixers), num_hidden_layers=len(mixers))
        weights = {name: values.astype(float) for name, values in load_file(folder / "model.safetensors").items()}
        return folder, partial(forward, weights, mixers)

    return write


def awkward(**options):
    """Steps end inside prompts and pages, and there are fewer slots than `PROMPTS`."""
    return options_for(**{"step_tokens": 13, "max_num_seqs": 3} | options)


@pytest.mark.parametrize(("devices", "slots", "width"), [(1, 3, SUMS), (1, 7, SUMS), (2, 3, 64)])
def test_the_plan_has_a_sum_for_each_layer_and_slot(write, devices, slots, width):
    folder, _ = write("sum", "attention", "both")
    plan = plan_with(folder, awkward(tensor_parallel_size=devices, max_num_seqs=slots))
    slots += plan.to_json()["state_snapshots"]
    assert [device.state_bytes for device in plan.usage.devices] == [2 * slots * width * 4] * devices


def test_sums_outlast_chunks_reused_slots_and_preemption(write):
    folder, forward = write("sum", "attention")
    with loaded(folder, with_least_memory(folder, awkward(swap_space=2**-12))) as llm:
        assert_generates_as(forward, llm, tokens=30)
        assert llm.stats().preemptions_total > 0


ARRANGEMENTS = {
    "tp": {"tensor_parallel_size": 2},
    "pp": {"pipeline_parallel_size": 2},
    "host": {"tier": "host"},
    "disk": {"tier": "disk"},
    "every-bucket": {"enforce_eager": False},
    "streamed": {"tier": "host", "step_tokens": 29, "tensor_parallel_size": 2},
    "disk-pp": {"tier": "disk", "device_memory": "1GiB", "pipeline_parallel_size": 2},
    "tp-pp": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
}
MODELS = {"hybrid": ("sum", "attention"), "sums-alone": ("sum", "sum"), "tuple": ("both", "both")}
QUICK = {("hybrid", "pp"), ("hybrid", "host"), ("sums-alone", "disk"), ("tuple", "tp")}


@pytest.mark.parametrize(
    ("model", "arrangement"),
    [
        pytest.param(model, arrangement, marks=() if (model, arrangement) in QUICK else pytest.mark.slow)
        for model in MODELS
        for arrangement in ARRANGEMENTS
    ],
)
def test_sums_are_right_wherever_the_blocks_are(write, model, arrangement):
    (folder, forward), options = write(*MODELS[model]), ARRANGEMENTS[arrangement]
    with loaded(folder, awkward(**options)) as llm:
        layout = llm.plan.layout
        assert layout.tensor_parallel_size == options.get("tensor_parallel_size", 1)
        assert layout.placements[-2].group + 1 == options.get("pipeline_parallel_size", 1)
        assert {placement.tier for placement in layout.placements[1:-1]} == {options.get("tier", "device")}
        assert_generates_as(forward, llm)


@pytest.mark.parametrize("model", ["hybrid", pytest.param("sums-alone", marks=pytest.mark.slow)])
def test_a_prompt_that_comes_again_goes_on_from_a_snapshot(write, model):
    (folder, forward), prompt = write(*MODELS[model]), (TEXT * 2)[:60]
    with loaded(folder, awkward(enable_prefix_caching=True)) as llm:
        # A request for the prompt's log-probabilities would reuse no prefix in any model.
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
        results = [llm.generate(prompt, params)[0] for _ in range(2)]
    assert [result.num_cached_tokens for result in results] == [0, 16]
    expected = plain.log_softmax(forward(prompt))[-1].max()
    assert results[1].outputs[0].cumulative_logprob == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_wrong_guesses_leave_nothing_in_the_sums(write, tmp_path, monkeypatch, method):
    monkeypatch.setattr("jaxinfer.engine.costs.CostCurve.at_least", lambda self, tokens: 1.0)
    monkeypatch.setattr("jaxinfer.engine.speculation.draft_model.RunningDrafter.seconds_per_guess", lambda *_: 0.0)
    folder, forward = write("sum", "attention")
    draft = write_tiny_model(tmp_path / "draft", "summing", mixers=["sum", "attention"], rope_theta=5.0)
    config = {"prompt_lookup_min": 1} if method == "ngram" else {"model": str(draft)}
    with loaded(folder, awkward(speculative_config={"method": method} | config)) as llm:
        assert_generates_as(forward, llm, tokens=30)
        assert 0 < llm.stats().accepted_draft_tokens_total < llm.stats().draft_tokens_total


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_module_keeps_the_sums_of_a_batch_apart(write, devices):
    folder, forward = write("sum", "both")
    ids = np.reshape(TEXT[:38], (2, 19))
    logits = jaxinfer.load_model(folder, dtype="float32", tensor_parallel_size=devices)(ids)
    np.testing.assert_allclose(logits, [forward(each) for each in ids], rtol=0, atol=TOLERANCE)


def test_the_manuals_example_works_as_printed(write):
    folder, forward = write("maximum")
    with loaded(folder, awkward()) as llm:
        assert_generates_as(forward, llm)
