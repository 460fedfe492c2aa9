"""Command lines written for llama-server and vLLM."""

import logging

import pytest

from jaxinfer.cli import foreign_flags
from jaxinfer.cli.arguments import CommandParser
from jaxinfer.cli.main import load_command
from jaxinfer.cli.pasted import ROWS, is_flag
from jaxinfer.cli.serve import server_options
from jaxinfer.errors import UsageError
from jaxinfer.formats.files import ModelFile
from jaxinfer.formats.gguf.parts import choose_model
from tests.cli.test_arguments import read


@pytest.mark.parametrize(
    ("pasted", "ours"),
    [
        ("-hf a/b:Q8_0 -c 8192 -np 2", "-m a/b:Q8_0 --max-model-len 8k --max-num-seqs 2"),
        ("-hff Q/b-1.gguf --hf-repo=a/b:Q8_0", "-m a/b:b-1.gguf"),
        ("m -a x,y", "m --served-model-name x y"),
        ("-fa m -c 0 -np -1 -n -1 -ngl -1 --mirostat 0 --draft-max 8 -s -1", "m"),
        ("--enforce-eager -fa on m -ot exps=CPU --no-mmap --jinja -mm p.gguf", "m --enforce-eager --mmproj p.gguf"),
        ("m --limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video 0", "m --limit-mm-per-prompt 2"),
        ("m -ngl 0 --device none --no-cache-prompt", "m --device cpu --no-enable-prefix-caching"),
        ("m -ctk q8_0 -ctv q4_0", "m --kv-cache-dtype int8"),
        ("m -ctk f16 -ctv F16 --device CUDA0,CUDA1", "m"),
        ("m -c 1 -c 64k -ctk f16 --max-model-len 99 --kv-cache-dtype fp8", "m --max-model-len 99 --kv-cache-dtype fp8"),
        ("m --max-model-len 4k -c 4096", "m --max-model-len 4096"),
        ("m --temp 0 --repeat_penalty 1.1 -n 9", "m --temperature 0 --repetition-penalty 1.1 --max-tokens 9"),
        (r"m --dry-sequence-breaker '\n' --dry-sequence-breaker -", r"""m --dry-sequence-breakers '["\n", "-"]'"""),
        ("m --dry-sequence-breaker none", "m --dry-sequence-breakers []"),
        (
            """m --reasoning off --chat-template-kwargs '{"a": 1}' --reasoning-budget 0""",
            """m --default-chat-template-kwargs '{"a": 1, "enable_thinking": false}' --thinking-token-budget 0""",
        ),
        ("m -md d --draft-max 64", """m --speculative-config '{"model": "d", "num_speculative_tokens": 32}'"""),
        (
            "m --speculative-config.method mtp --speculative_config.num_speculative_tokens=2",
            "m --spec-draft-n-max 2 --spec-type draft-mtp",
        ),
        ("m --tp 2 --load_format mistral -ep -O3 --limit-mm-per-prompt.video 0 --cuda-graph-sizes 1 2", "m -tp 2"),
        ("m --quantization moe_wna16 --headless --kv-cache-memory-bytes 8G --stream-interval 20 -otd x=CPU", "m"),
        ("m --speculative-model d --num-speculative-tokens 3", "m -md d --draft-max 3"),
        ("""m --speculative-config '{"method": "mtp", "moe_backend": "triton"}'""", "m --spec-type draft-mtp"),
        ("""m --hf-overrides '{"text_config": {"rope_parameters": {}}}' -dp 1""", "m"),
    ],
)
def test_a_pasted_line_means_what_ours_does(pasted, ours):
    assert read(f"serve {pasted}") == read(f"serve {ours}")


@pytest.mark.parametrize("command", ["plan", "chat", "bench", "generate -p Hi"])
def test_other_commands_take_a_servers_line(command):
    invocation = read(f"{command} -hf a/b -c 512 --temp 0.6 --alias x -n 7 --port 1 -ngl 99")
    assert (invocation.model, invocation.engine.max_model_len) == ("a/b:latest", 512)


@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        ("m-BF16 m-Q4_K_M m-Q8_0", "latest", "m-Q4_K_M"),
        ("m-BF16 m-Q8_0", "latest", "m-Q8_0"),
        ("m-mxfp4 mmproj-F16 eagle3-m-Q8_0", "latest", "m-mxfp4"),
        ("m-Q8_0 MTP/mtp-m-Q8_0 dflash-m-Q8_0", "Q8_0", "m-Q8_0"),
        ("m-MTP-Q8_0 m-BF16", "Q8_0", "m-MTP-Q8_0"),
        ("mtp-m-Q8_0", "Q8_0", "mtp-m-Q8_0"),
        ("m-Q4_K_M m-UD-Q4_K_M", "Q4_K_M", "m-Q4_K_M"),
        ("m-Q4_K_M m-UD-Q4_K_M", "UD-Q4_K_M", "m-UD-Q4_K_M"),
        ("m-Q8_0 m-UD-Q4_K_M", "Q4_K_M", "m-UD-Q4_K_M"),
    ],
)
def test_a_repositorys_tag_gives_the_file_that_llama_cpp_would_take(tmp_path, names, tag, chosen):
    files = [ModelFile.at(f"{name}.gguf", tmp_path) for name in names.split()]
    for each in (tag, f"{chosen}.gguf"):
        assert [file.name for file in choose_model(files, name="a/b", chosen=None, tag=each)] == [f"{chosen}.gguf"]


def test_an_unknown_flag_is_not_likened_to_an_unrelated_one():
    with pytest.raises(UsageError, match=r"no option --allow-credentials\. Drop it"):
        read("serve m --allow-credentials")


def test_a_value_of_ours_is_not_taken_for_a_pasted_flag():
    assert read("generate m -p -c --stop --jinja") == read("generate m -p=-c --stop=--jinja")


def test_flags_with_one_explanation_share_a_line(caplog):
    with caplog.at_level(logging.INFO, "jaxinfer"):
        read("serve m -ngl 99 --jinja --n-cpu-moe 20 --temp 1")
    assert [line.partition(": the ")[0] for line in caplog.messages] == ["-ngl, --n-cpu-moe", "--jinja"]


def test_every_flag_that_needs_a_change_is_named_at_once():
    with pytest.raises(UsageError) as caught:
        read("serve m --frob -1 --ctx-sise 4 --lora a b -hft SECRET --chat-template chatml -np x --mlock=1 -c")
    heading, *lines = str(caught.value).splitlines()
    named = ["--frob", "Did you mean --ctx-size", "--lora: name", "HF_TOKEN", "-np takes", "--mlock", "-c needs"]
    assert heading == "8 flags need a change:" and "SECRET" not in str(caught.value)
    assert all(name in line for name, line in zip([*named, "--chat-template"], lines, strict=True))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("-hf a/b", "--model c"),
        ("-hf a/b", "c.gguf"),
        ("--max-model-len 4096", "-c 8192"),
        ("--kv-cache-dtype fp8", "-ctk q8_0"),
        ("-ngl 0", "--device cuda"),
        ("--temp 0.6", "--temperature 1"),
        ("--no-cache-prompt", "--enable-prefix-caching"),
        ("--reasoning off", """--chat-template-kwargs '{"enable_thinking": true}'"""),
        ("--spec-type ngram-mod", "-md d.gguf"),
        ("--top-k 3", """--override-generation-config '{"top_k": 4}'"""),
    ],
)
def test_flags_that_contradict_each_other_are_both_named(first, second):
    with pytest.raises(UsageError, match="Drop one") as caught:
        server_options(read(f"serve {'' if '-hf' in first else 'm'} {first} {second}"))
    assert first in str(caught.value) and second.split()[0] in str(caught.value)


def test_every_row_does_something_and_hides_no_other():
    parser = CommandParser("serve", load_command("serve"))
    spellings = [word for usage in (*foreign_flags.LLAMA_SERVER, *foreign_flags.VLLM) for word in usage.split()]
    assert sorted(filter(is_flag, spellings)) == sorted(ROWS)
    assert not ROWS.keys() & parser._flags.keys()
    for row in ROWS.values():
        meaning = row.rule("{}" if row.takes == "JSON" else "2")
        assert meaning.settings or meaning.note or meaning.refusal
        assert all(key.partition(".")[0] in parser.declared for key in meaning.settings)
