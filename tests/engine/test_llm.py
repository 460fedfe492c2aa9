"""The Python API on a tiny model whose tokens are bytes."""

import asyncio
import gc
import json
import multiprocessing
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from jaxinfer import LLM, AsyncLLM, CheckpointError, EngineError, RequestError, SamplingParams, StructuredOutputsParams
from tests.tiny import write_tiny_model

EOS = 1
GREEDY = SamplingParams(temperature=0, ignore_eos=True)


def complete(llm, prompt="Once upon a time", **settings):
    return llm.generate(prompt, SamplingParams(**{"temperature": 0} | settings))[0].outputs[0]


def token(llm, character):
    return llm.tokenizer.encode(character, add_special_tokens=False)[0]


def test_every_spelling_of_a_prompt_gives_the_same_completion(llm):
    token_ids = llm.tokenizer.encode("Hello")
    spellings = ["Hello", {"prompt": "Hello"}, {"prompt_token_ids": token_ids}, token_ids, np.array(token_ids)]
    results = llm.generate(spellings, GREEDY) + llm.generate(token_ids, GREEDY)
    assert [result.outputs for result in results] == [results[0].outputs] * 6
    assert results[0].outputs[0].finish_reason == "length"
    assert llm.generate([]) == []


def test_progress_is_shown_on_stderr_when_asked_for(llm, capsys):
    llm.generate(["a", "b"], GREEDY, use_tqdm=True)
    shown = capsys.readouterr()
    assert (shown.out, "100%" in shown.err) == ("", True)


def test_a_stream_adds_up_to_the_whole_completion(llm):
    params = replace(GREEDY, logprobs=2, max_tokens=30)
    whole, *pieces = llm.stream("Hello", params)
    for piece in pieces:
        whole.extend(piece)
    (expected,) = llm.generate("Hello", params)[0].outputs
    assert (whole.text, whole.token_ids, whole.logprobs) == (expected.text, expected.token_ids, expected.logprobs)
    assert whole.cumulative_logprob == pytest.approx(sum(next(iter(each.values())).logprob for each in whole.logprobs))


def test_chat_takes_one_conversation_or_several_and_writes_one_bos(llm):
    conversation = [{"role": "user", "content": "Hi"}]
    (alone,), (first, second) = llm.chat(conversation, GREEDY), llm.chat([conversation] * 2, GREEDY)
    assert alone.prompt == "<s>user: Hi\nassistant: "
    assert alone.prompt_token_ids.count(0) == 1
    assert alone.outputs == first.outputs == second.outputs


def test_chat_shows_tools_to_a_model_whose_template_would_leave_them_out(llm):
    tools = [{"type": "function", "function": {"name": "get_clock"}}]
    assert "get_clock" in llm.tokenizer.decode(llm.encode_chat([{"role": "user", "content": "Hi"}], tools=tools))


def test_chat_keeps_earlier_calls_when_no_tools_are_given(llm):
    call = {"id": "call_1", "function": {"name": "get_clock", "arguments": "{}"}}
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    assert "get_clock" in llm.tokenizer.decode(llm.encode_chat([*turns, {"role": "tool", "content": "noon"}]))


@pytest.mark.parametrize("keyword", ["chat_template", "tools", "chat_template_kwargs"])
def test_chat_names_a_keyword_that_it_cannot_use(llm, keyword):
    with pytest.raises(RequestError, match=keyword):
        llm.chat([{"role": "user", "content": "Hi"}], **{keyword: "text"})


def test_a_seed_gives_the_same_draws_alone_and_in_a_crowd_and_each_choice_its_own(llm):
    seeded = SamplingParams(seed=7, n=3, top_p=0.9, ignore_eos=True)
    (alone,) = llm.generate("Hello", seeded)
    unseeded = replace(seeded, seed=-1)
    first, crowded, second = llm.generate(["Hello"] * 3, [unseeded, seeded, unseeded])
    assert crowded.outputs == alone.outputs
    assert len({tuple(choice.token_ids) for result in (alone, first, second) for choice in result.outputs}) == 9


def test_penalties_follow_their_definitions(llm):
    """Among two allowed tokens only the difference of their logits matters, and log-probabilities give that."""
    prompt = llm.tokenizer.encode("Hello")
    a, b = token(llm, "a"), token(llm, "b")
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 0.7}
    choice = complete(llm, prompt, logit_bias={a: 100, b: 99}, max_tokens=12, **penalties)
    for position, chosen in enumerate(choice.token_ids):
        before = choice.token_ids[:position]
        scored = llm.generate(
            [[*prompt, *before, each] for each in (a, b)], SamplingParams(max_tokens=0, prompt_logprobs=0)
        )
        totals = {
            each: result.prompt_logprobs[-1][each].logprob + bias - 1.5 * (each in before) - 0.7 * before.count(each)
            for each, bias, result in zip((a, b), (100, 99), scored, strict=True)
        }
        assert chosen == max(totals, key=totals.get)


def test_a_repetition_penalty_counts_the_prompt_and_the_output(llm):
    prompt = list(range(2, 130))
    token_ids = complete(llm, prompt, repetition_penalty=1000, max_tokens=40, ignore_eos=True).token_ids
    assert len({*prompt, *token_ids}) == len(prompt) + 40


@pytest.mark.parametrize(("include", "text"), [(False, "ab"), (True, "abcd")])
def test_no_part_of_a_stop_string_is_streamed(llm, include, text):
    form = StructuredOutputsParams(regex="abcdefg")
    params = SamplingParams(structured_outputs=form, stop=["bx", "cd"], include_stop_str_in_output=include)
    pieces = list(llm.stream("Hi", params))
    assert "".join(piece.text for piece in pieces) == text
    assert (pieces[-1].finish_reason, pieces[-1].stop_reason) == ("stop", "cd")


def test_text_held_for_a_stop_string_is_released_at_the_end(llm):
    assert complete(llm, logit_bias={token(llm, "A"): 100}, stop="AAAAB", max_tokens=3).text == "AAA"


def test_stop_tokens_end_a_choice_but_not_before_min_tokens(llm):
    ended = complete(llm, logit_bias={EOS: 100}, min_tokens=3, skip_special_tokens=False)
    assert (ended.token_ids.index(EOS), ended.finish_reason, ended.stop_reason) == (3, "stop", None)
    assert "</s>" not in ended.text
    assert complete(llm, logit_bias={EOS: 100}, ignore_eos=True).token_ids == [EOS] * 16
    stopped = complete(llm, logit_bias={40: 100}, stop_token_ids=[40], ignore_eos=True)
    assert (stopped.text, stopped.token_ids, stopped.stop_reason) == ("", [40], 40)


def test_ids_with_no_token_are_never_drawn(llm):
    assert max(complete(llm, temperature=50, logit_bias={271: 100}, max_tokens=60, ignore_eos=True).token_ids) < 258


def test_max_tokens_is_clamped_to_the_context(llm):
    for max_tokens in (None, 10**30):
        assert len(complete(llm, [5] * 250, max_tokens=max_tokens, ignore_eos=True).token_ids) == 6


def test_a_prompt_that_fills_the_context_is_scored_in_full_though_it_is_cached(llm):
    params = SamplingParams(max_tokens=0, prompt_logprobs=1, n=2)
    first, again = (llm.generate(list(range(256)), params)[0] for _ in range(2))
    assert (len(first.prompt_logprobs), first.prompt_logprobs[0]) == (256, None)
    assert again.prompt_logprobs == first.prompt_logprobs
    assert [(choice.token_ids, choice.finish_reason) for choice in again.outputs] == [([], "length")] * 2
    assert llm.generate([5], params)[0].prompt_logprobs == [None]


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([5] * 300, {}, "300 tokens.*holds 256.*--max-model-len 301"),
        ([5] * 256, {}, "256 tokens.*holds 256"),
        ("word " * 10**6, {}, "about 5000000 tokens"),
        ([5, 272], {}, "token id 272.*0 to 271"),
        ([-1], {}, "token id -1"),
        ([5, 1.5], {}, "A prompt must be"),
        ({"text": "Hi"}, {}, "A prompt must be"),
        (None, {}, "A prompt must be"),
        ("", {}, "empty"),
        ("Hi", {"logit_bias": {"999": 1}}, "logit_bias has the token id 999"),
        ("Hi", {"stop_token_ids": [999]}, "stop_token_ids has the token id 999"),
        ("Hi", {"structured_outputs": StructuredOutputsParams(regex="(")}, "grammar"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_before_anything_runs(llm, prompt, settings, message):
    before = llm.stats()
    with pytest.raises(RequestError, match=f"(?s)Prompt 1: .*{message}"):
        llm.generate(["fine", prompt], [GREEDY, SamplingParams(**settings)])
    assert llm.stats() == before


def test_output_under_a_schema_validates_at_a_high_temperature(llm):
    properties = {"name": {"type": "string", "maxLength": 4}, "size": {"enum": [1, 22]}}
    schema = {"type": "object", "properties": properties, "required": ["name", "size"], "additionalProperties": False}
    form = StructuredOutputsParams(json=schema)
    params = SamplingParams(temperature=1.8, n=8, seed=0, max_tokens=200, min_tokens=100, structured_outputs=form)
    for choice in llm.generate("Hi", params)[0].outputs:
        jsonschema.validate(json.loads(choice.text), schema)
        assert choice.finish_reason == "stop"


def test_the_checkpoints_defaults_fill_what_the_caller_left_unset_and_any_eos_stops(load, tmp_path, llm):
    folder = write_tiny_model(tmp_path, eos_token_id=7)
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "top_p": 9, "eos_token_id": [8, 9]}))
    with load(folder) as own:
        greedy = complete(llm, ignore_eos=True).token_ids
        assert complete(own, temperature=None, ignore_eos=True).token_ids == greedy
        assert complete(own, temperature=None, top_k=0, seed=0, ignore_eos=True).token_ids != greedy
        for eos in (EOS, 7, 8, 9):
            assert complete(own, logit_bias={eos: 100}).token_ids == [eos]


def test_a_checkpoint_with_no_tokenizer_works_with_token_ids(load, tmp_path):
    folder = write_tiny_model(tmp_path)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with load(folder) as bare:
        choice = complete(bare, [5, 6], ignore_eos=True, logprobs=1)
        assert (len(choice.token_ids), choice.text) == (16, "")
        with pytest.raises(RequestError, match="needs a tokenizer"):
            bare.generate("Hi")


def test_a_broken_tokenizer_stops_the_load(load, tmp_path):
    folder = write_tiny_model(tmp_path)
    (folder / "tokenizer.json").write_text('{"version":')
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        load(folder)


def test_async_calls_give_what_blocking_ones_give(load, tiny_model, llm):
    async def scenario():
        async with load(tiny_model, AsyncLLM) as engine:
            with pytest.raises(RequestError):
                await engine.submit([999])
            death = asyncio.create_task(engine.wait_for_failure())
            (whole,), _ = await asyncio.gather(
                engine.generate("Hello", GREEDY), engine.chat([{"role": "user", "content": "Hi"}])
            )
            streamed = "".join([piece.text async for piece in engine.stream("Hello", GREEDY)])
            assert not death.done()
        assert "closed" in str(await death)
        with pytest.raises(EngineError, match="closed"):
            await engine.generate("Hello")
        return whole.outputs[0].text, streamed

    assert asyncio.run(scenario()) == (llm.generate("Hello", GREEDY)[0].outputs[0].text,) * 2


def test_a_dropped_model_stops_its_threads_once_its_streams_are_done(load, tiny_model):
    before = set(threading.enumerate())
    pieces = load(tiny_model).stream("Hello", GREEDY)
    threads = [thread for thread in set(threading.enumerate()) - before if thread.name == "jaxinfer-engine"]
    gc.collect()
    assert sum(len(piece.token_ids) for piece in pieces) == 16
    gc.collect()
    (thread,) = threads
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", [False, True])
@pytest.mark.usefixtures("heeds_ctrl_c")
def test_the_interpreter_ends_cleanly_with_requests_running(tiny_model, interrupt):
    script = f"""
from jaxinfer import LLM, SamplingParams
llm = LLM({str(tiny_model)!r}, enforce_eager=True, max_num_seqs=1)
stream = llm.submit("Hi", SamplingParams(n=128, max_tokens=None, ignore_eos=True))
next(stream)
try:
    print("running", flush=True)
    {"stream.result()" if interrupt else "pass"}
except KeyboardInterrupt:
    print("interrupted")
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as process:
        assert process.stdout.readline() == "running\n"
        if interrupt:
            process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, output, "Traceback" in errors) == (0, "interrupted\n" * interrupt, False)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_that_it_cannot_run_the_model(llm, tiny_model):
    def child(pipe):
        for use in (lambda: llm.generate("Hi"), running.result, lambda: LLM(tiny_model)):
            try:
                use()
            except EngineError as error:
                pipe.send(str(error))
        llm.close()

    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()
    with llm.submit("Hi", SamplingParams(max_tokens=None, ignore_eos=True, n=8)) as running:
        process = fork.Process(target=child, args=(theirs,), daemon=True)
        process.start()
        process.join(30)
    assert process.exitcode == 0
    assert ["made by fork" in ours.recv() for _ in range(3) if ours.poll()] == [True] * 3
    assert llm.generate("Hi")[0].finished
