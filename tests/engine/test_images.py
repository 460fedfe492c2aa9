"""Images through the whole engine, against transformers."""

import io
import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxinfer import LLM, RequestError, SamplingParams, load_tokenizer
from jaxinfer.cli.main import main
from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import prepare
from jaxinfer.runtime.tower import TowerRunner
from tests import pictures
from tests.marks import slow_but
from tests.pictures import VISION, conversations, noise, part, text
from tests.real import real_repository

slow = pytest.mark.slow
FAMILIES = ["qwen3_5", "gemma3", "gemma4", "gemma4-e", "gemma4_unified", "smolvlm"]
# The smallest step that each can take, so that prompts are cut inside images, or else at their edges.
STEP_TOKENS = {"gemma3": 32, "gemma4": 72, "gemma4_unified": 72}
SCORED = SamplingParams(temperature=0, max_tokens=6, logprobs=0, prompt_logprobs=0, ignore_eos=True)
GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True)


@contextmanager
def loaded(family, model=None, *, device_bytes=None, **options):
    sizes = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": STEP_TOKENS.get(family, 16)}
    options = EngineOptions.parse(**{"dtype": "float32", "enforce_eager": True} | sizes | options)
    options = replace(options, device_memory=(device_bytes,)) if device_bytes else options
    with LLM.from_plan(*prepare(model or VISION / family, options), options, warm_up=False) as llm:
        yield llm


def reply_scores(result):
    reply = result.outputs[0]
    return [each[token].logprob for token, each in zip(reply.token_ids, reply.logprobs, strict=True)]


def assert_matches_transformers(llm, family, params=SCORED):
    """All conversations share the batch."""
    for result, case in zip(
        llm.chat(list(conversations().values()), params), pictures.expected(family).values(), strict=True
    ):
        assert result.prompt_token_ids == case["ids"]
        if params.prompt_logprobs is not None:
            scores = [
                each[token].logprob for token, each in zip(case["ids"][1:], result.prompt_logprobs[1:], strict=True)
            ]
            np.testing.assert_allclose(scores, case["logprobs"], rtol=0, atol=0.02)
        assert result.outputs[0].token_ids[: len(case["reply"])] == case["reply"]
        np.testing.assert_allclose(
            reply_scores(result)[: len(case["reply"])], case["reply_logprobs"], rtol=0, atol=0.02
        )


@pytest.mark.parametrize("family", slow_but(FAMILIES, "gemma3"))
def test_one_and_two_images_match_transformers_across_chunks_and_from_the_prefix_cache(family):
    with loaded(family) as llm:
        assert_matches_transformers(llm, family)
        for name, case in pictures.expected(family).items():
            _, again = (llm.chat(conversations()[name], GREEDY)[0] for _ in range(2))
            assert again.num_cached_tokens and again.outputs[0].token_ids[: len(case["reply"])] == case["reply"]


@slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5", {"tensor_parallel_size": 2, "speculative_config": {"method": "ngram"}}),
        ("gemma4", {"tensor_parallel_size": 2}),
        ("gemma3", {"kernels": "pallas"}),
        ("gemma3", {"kernels": "reference", "pipeline_parallel_size": 2}),
        ("smolvlm", {"device_memory": "1GiB", "cpu_offload_gb": 1}),
    ],
    ids=str,
)
def test_images_work_with_sharding_offload_speculation_and_every_back_end(family, options):
    with loaded(family, **options) as llm:
        assert_matches_transformers(llm, family)


@slow
def test_the_tower_runs_on_the_host_when_the_device_has_no_room():
    with loaded("smolvlm", language_model_only=True, device_memory="1GiB", max_num_seqs=1) as llm:
        needed_bytes = llm.plan.usage.devices[0].total_bytes
    with loaded("smolvlm", device_bytes=needed_bytes + 2**13, max_num_seqs=1) as llm:
        assert llm.plan.to_json()["vision"]["place"] == "host"
        assert_matches_transformers(llm, "smolvlm")


@slow
@pytest.mark.parametrize("family", [each for each in FAMILIES if (VISION / each / "mmproj.gguf").exists()])
def test_the_converters_mmproj_is_the_same_tower(family):
    """An mmproj does not carry the processor's bounds on an image's size."""
    bounds = {"gemma4": 70, "gemma4-e": 70, "qwen3_5": 40}.get(family)
    with loaded(family, mmproj="mmproj.gguf", image_max_tokens=bounds) as llm:
        assert llm.plan.layout.tower.checkpoint.name == "mmproj.gguf"
        result, case = llm.chat(conversations()["two"], GREEDY)[0], pictures.expected(family)["two"]
    assert (result.prompt_token_ids, result.outputs[0].token_ids) == (case["ids"], case["reply"])
    np.testing.assert_allclose(reply_scores(result), case["reply_logprobs"], rtol=0, atol=0.02)


@slow
@pytest.mark.parametrize("family", ["gemma4-e", "qwen3_5"])
def test_a_converted_checkpoint_keeps_its_tower(family, tmp_path):
    assert main(["convert", str(VISION / family), str(tmp_path / "out")]) == 0
    with loaded(family, tmp_path / "out") as llm:
        assert_matches_transformers(llm, family)


@slow
def test_the_prefix_cache_tells_images_apart_and_spares_the_tower():
    def ask(seed):
        return llm.chat([{"role": "user", "content": [part(noise(40, 40, seed)), text("Tell me all. " * 4)]}], GREEDY)[
            0
        ]

    with (
        loaded("gemma3") as llm,
        mock.patch.object(TowerRunner, "encode", autospec=True, side_effect=TowerRunner.encode) as runs,
    ):
        first, other, again = ask(0), ask(1), ask(0)
    assert first.prompt_token_ids == other.prompt_token_ids
    assert (other.num_cached_tokens, runs.call_count) == (0, 2)
    assert again.num_cached_tokens >= 80
    assert reply_scores(again) == pytest.approx(reply_scores(first), abs=1e-4) != reply_scores(other)


@slow
def test_no_size_of_image_compiles_anything():
    sizes = [(1, 1), (9, 200), (3000, 2), (64, 64), (100, 90), (500, 500)]
    with LLM(
        VISION / "qwen3_5", max_model_len=512, max_num_seqs=2, max_num_batched_tokens=32, image_max_tokens=256
    ) as llm:
        compiled = llm.stats().compilations_total
        results = [llm.chat([{"role": "user", "content": [part(noise(*size))]}], GREEDY)[0] for size in sizes]
        assert llm.stats().compilations_total == compiled
    counts = [result.prompt_token_ids.count(3) for result in results]
    assert (min(counts), max(counts)) == (4, 256)


@slow
def test_a_plain_prompt_takes_images_as_in_vllm_and_a_typed_placeholder_stays_text():
    case = pictures.expected("gemma3")["one"]
    with loaded("gemma3") as llm:
        prompt = {
            "prompt": "<s>user: <start_of_image>What is it?</s>assistant:",
            "multi_modal_data": {"image": noise(90, 50)},
        }
        assert llm.generate(prompt, GREEDY)[0].outputs[0].token_ids == case["reply"]
        with pytest.raises(RequestError, match="2 images, and the prompt has <start_of_image> 1 times"):
            llm.generate(prompt | {"multi_modal_data": {"image": [noise(9, 9)] * 2}})
        with pytest.raises(RequestError, match="prepare_chat"):
            llm.encode_chat(conversations()["one"])
        typed = [{"role": "user", "content": [text("<image_soft_token>"), part(noise(9, 9))]}]
        prepared = llm.prepare_chat(typed)
        assert [(tile.stop - tile.start) for tile in prepared.tiles] == [prepared.token_ids.count(3) - 1] == [25]


@slow
def test_a_tower_that_fails_fails_only_the_request_with_the_image():
    with loaded("gemma3") as llm, mock.patch.object(TowerRunner, "programs", side_effect=MemoryError):
        failing, other = llm.submit(llm.prepare_chat(conversations()["one"]), GREEDY), llm.submit("Hello", GREEDY)
        with pytest.raises(Exception, match="MemoryError"):
            failing.result()
        assert len(other.result().outputs[0].token_ids) == 6


@slow
def test_a_damaged_tower_leaves_the_language_model_running(tmp_path):
    folder = shutil.copytree(VISION / "gemma3", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["hidden_size"] = 96
    (folder / "config.json").write_text(json.dumps(config))
    with loaded("gemma3", folder) as llm, pytest.raises(RequestError, match=r"tower is left out: .* has the shape"):
        assert llm.generate("Hello", GREEDY)[0].outputs[0].token_ids
        llm.chat(conversations()["one"])


@slow
def test_real_smolvlm_gives_the_answer_of_transformers():
    case = json.loads((VISION / "real.json").read_text())
    folder = real_repository("HuggingFaceTB/SmolVLM-256M-Instruct", "*processor_config.json", "chat_template.json")
    with loaded("smolvlm", folder, max_model_len=512, max_num_batched_tokens=256, dtype="auto") as llm:
        messages = [{"role": "user", "content": [part(pictures.shapes()), text(case["question"])]}]
        [result] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=32))
    assert (len(result.prompt_token_ids), result.outputs[0].token_ids) == (case["prompt_tokens"], case["reply"])


@slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_many_requests_in_a_cramped_cache_get_what_each_gets_alone(family):
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    chats = [
        [{"role": "user", "content": [text("a" * seed), *[part(noise(50, 40, seed % 5))] * (seed % 3), text("Why?")]}]
        for seed in range(16)
    ]
    with loaded(family, max_model_len=160, max_num_seqs=8, device_memory="1GiB") as llm:
        alone = [llm.chat(each, params)[0].outputs[0].token_ids for each in chats]
    options = EngineOptions.parse(dtype="float32", enforce_eager=True, max_model_len=160, max_num_seqs=8)
    options = options.updated(max_num_batched_tokens=STEP_TOKENS.get(family, 16))
    description, plan = prepare(VISION / family, options)
    cramped = replace(plan, layout=replace(plan.layout, pool_tokens=288))
    with LLM.from_plan(description, cramped, options, warm_up=False) as llm:
        assert [each.outputs[0].token_ids for each in llm.chat(chats, params)] == alone
        assert llm.stats().preemptions_total


@slow
def test_the_terminal_chat_takes_a_file_for_its_next_message(tmp_path, monkeypatch, capsys):
    noise(90, 50).save(path := tmp_path / "a picture.png")
    (tmp_path / "notes.txt").write_text("No picture")
    lines = [f"/image {tmp_path}/notes.txt", f"/image {tmp_path}/absent.png", f"/image '{path}'", "What is it?"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    flags = ["--dtype=float32", "--max-model-len=128", "--enforce-eager", "--temperature=0", "--max-tokens=6"]
    assert main(["chat", str(VISION / "gemma3"), *flags]) == 0
    shown, reply = capsys.readouterr(), pictures.expected("gemma3")["one"]["reply"]
    assert shown.out == load_tokenizer(VISION / "gemma3").decode(reply, skip_special_tokens=True) + "\n"
    assert shown.err.count("error:") == 2


@slow
def test_decodes_make_way_for_an_image_that_fills_a_step():
    long = SamplingParams(max_tokens=400, ignore_eos=True)
    with loaded("gemma3", max_num_batched_tokens=25, max_model_len=512) as llm, llm.submit("Hi", long):
        [output] = llm.chat(conversations()["one"], GREEDY)
        assert output.outputs[0].token_ids == pictures.expected("gemma3")["one"]["reply"]
        assert llm.stats().generation_tokens_total < 400


@slow
@pytest.mark.parametrize(
    ("family", "kernel"), [("gemma3", "patch_embedding.weight"), ("qwen3_5", "patch_embed.proj.weight")]
)
def test_a_kernel_with_its_channels_last_as_in_mlx_is_the_same_kernel(family, kernel, tmp_path):
    file = shutil.copytree(VISION / family, tmp_path / "model") / "model.safetensors"
    tensors = load_file(file)
    save_file(
        tensors | {name: np.moveaxis(tensors[name], 1, -1).copy() for name in tensors if name.endswith(kernel)}, file
    )
    with loaded(family, file.parent) as llm:
        assert_matches_transformers(llm, family)
