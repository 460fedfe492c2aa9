"""A step as one program, and two of them in flight, give what the stages give."""

import pytest

from jaxinfer import LLM, SamplingParams, StructuredOutputsParams
from jaxinfer.planner.layout import Layout
from jaxinfer.runtime import programs
from jaxinfer.runtime.jax_setup import compilation_count
from jaxinfer.runtime.ledger import workspace_bytes
from jaxinfer.runtime.runner import Runner
from jaxinfer.runtime.weights.reader import WeightReader
from jaxinfer.runtime.whole_step import Results
from jaxinfer.units import GIB
from tests.engine.test_conversations import LINEAR
from tests.scoring import ARCHITECTURES, assert_matches_transformers, expected
from tests.tiny import write_tiny_model

PROMPTS = [[5, 6, 7], list(range(10, 47)), [9], [30, 31] * 4, [8, 7, 6, 5]]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=20, ignore_eos=True),
    SamplingParams(temperature=0.9, top_p=0.9, seed=1, max_tokens=12),
    SamplingParams(temperature=1, seed=2, max_tokens=9, repetition_penalty=1.3, presence_penalty=0.5),
    SamplingParams(temperature=1, seed=3, max_tokens=30, stop=["e", "t", "a"], logprobs=2),
    SamplingParams(
        temperature=1, seed=4, max_tokens=12, structured_outputs=StructuredOutputsParams(regex="[a-c]{2,9}")
    ),
]
CONFIGS = {
    "llama": {"num_hidden_layers": 4},
    "qwen3_5_text": LINEAR | {"num_hidden_layers": 4, "layer_types": LINEAR["layer_types"] * 2},
}
SLOW = pytest.mark.slow


def replies(model, **options):
    shapes = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16}
    with LLM(model, dtype="float32", **shapes | options) as llm:
        compilations = compilation_count()
        results = llm.generate(PROMPTS, PARAMS) + llm.generate(PROMPTS[0], PARAMS[0])
        assert options.get("enforce_eager") or compilation_count() == compilations
        assert bool(llm.plan.layout.whole_step_buckets) != bool(options.get("enforce_eager"))
    return [(each.token_ids, each.text, each.finish_reason) for result in results for each in result.outputs]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("llama", {}, id="llama"),
        pytest.param("llama", {"tensor_parallel_size": 2}, marks=SLOW, id="llama-tp2"),
        pytest.param("llama", {"speculative_config": {"method": "ngram"}}, marks=SLOW, id="llama-ngram"),
        # A larger step has more rows of logits, so that several decodes are one program too.
        pytest.param("qwen3_5_text", {"max_num_batched_tokens": 64}, marks=SLOW, id="hybrid"),
        pytest.param("qwen3_5_text", {"speculative_config": {"method": "ngram"}}, marks=SLOW, id="hybrid-ngram"),
    ],
)
def test_whole_steps_that_run_ahead_change_no_token(tmp_path, monkeypatch, family, options):
    model = write_tiny_model(tmp_path, family, **CONFIGS[family])
    staged = replies(model, enforce_eager=True, **options)
    monkeypatch.setattr(Layout, "runs_ahead", True)
    assert replies(model, **options) == staged


@SLOW
def test_a_step_that_would_exceed_the_plan_as_one_program_runs_in_stages(monkeypatch, caplog):
    def inflated(program):
        is_whole = isinstance(program.out_info, tuple) and isinstance(program.out_info[0], Results)
        return workspace_bytes(program) + GIB * is_whole

    monkeypatch.setattr(programs, "workspace_bytes", inflated)
    monkeypatch.setattr(Runner, "_run_whole", None)
    options = {"device_memory": "1GiB", "enforce_eager": False, "step_tokens": 16}
    assert_matches_transformers(ARCHITECTURES / "llama", expected("llama"), decoded=3, **options)
    assert "a step of 1 tokens needs 1.0 GiB" in caplog.text


def test_stacks_that_are_filled_on_the_devices_as_a_gpus_are_hold_the_same(monkeypatch):
    place = WeightReader.place_stack
    monkeypatch.setattr(WeightReader, "place_stack", lambda *given, **_: place(*given, in_host_memory=False))
    assert_matches_transformers(ARCHITECTURES / "llama", expected("llama"), tensor_parallel_size=2)
