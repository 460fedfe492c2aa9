"""The real coding agents, with the settings in docs/agents.md, against the real engine with scripted replies."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers

from jaxinfer.engine.async_llm import AsyncLLM
from jaxinfer.engine.sampling_params import StructuredOutputsParams
from jaxinfer.quant.encoding import PAGE_TOKENS
from jaxinfer.serve import limits
from tests.serve.live import LiveServer
from tests.serve.scripted import ScriptedLLM, hermes_call
from tests.serve.tool_clients import TOOL_TEMPLATE
from tests.tiny import SPECIAL_TOKENS, write_tiny_model

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"
TASK, NOTE, ANSWER = "What does note.txt say?", "The heron leaves at dawn.", "It is about a heron."
THOUGHT = "I should read it."
VOCABULARY = 2048


class ForcedLLM(AsyncLLM):
    """A grammar makes the random model call a tool, and then answer once the note is in its prompt."""

    async def submit(self, prompt, params, **options):
        reply = ANSWER
        if '"parameters"' in prompt.text:  # Agents also ask, with no tools, for such things as a title.
            self.turns.append((prompt, self.stats().cached_prompt_tokens_total))
            if NOTE not in prompt.text and len(self.turns) < 3:
                reply = f"<think>{THOUGHT}</think>{self.call}"
        forced = StructuredOutputsParams(choice=[reply])
        return await super().submit(prompt, replace(params, structured_outputs=forced), **options)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 32768, "num_hidden_layers": 1}
    folder = write_tiny_model(tmp_path_factory.mktemp("model"), num_attention_heads=2, **sizes)
    # In single bytes, an agent's instructions would not fit the context that the docs give.
    words = tokenizers.ByteLevelBPETokenizer()
    words.train(sorted(map(str, DOCS.glob("*.md"))), VOCABULARY, show_progress=False, special_tokens=SPECIAL_TOKENS)
    words.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    with ForcedLLM(folder, max_model_len=32768, max_num_seqs=2, enforce_eager=True) as llm:
        yield llm


class Agent:
    """It has a home of its own, and of our environment only the path."""

    def __init__(self, name, folder):
        if not (program := shutil.which(name)):
            pytest.skip(f"{name} is not on the PATH; npm has it")
        self.program, self.home, self.project = program, folder / "home", folder / "project"
        self.home.mkdir()
        self.project.mkdir()
        (self.project / "note.txt").write_text(NOTE)

    def run(self, *arguments, **variables):
        result = subprocess.run(
            [self.program, *arguments],
            env={"PATH": os.environ["PATH"], "HOME": str(self.home), **variables},
            cwd=self.project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


def settings(heading, server):
    section = (DOCS / "agents.md").read_text().partition(f"\n## {heading}\n")[2]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1].replace("http://127.0.0.1:8000", server.url)


def run_codex(agent, server, *options):
    (agent.home / ".codex").mkdir()
    (agent.home / ".codex/config.toml").write_text(settings("Codex", server))
    return agent.run("exec", "--strict-config", "--skip-git-repo-check", *options, TASK)


def run_claude(agent, server):
    return agent.run("-p", TASK, **dict(re.findall(r"export (\w+)=(.*)", settings("Claude Code", server))))


def run_opencode(agent, server):
    (agent.project / "opencode.json").write_text(settings("opencode", server))
    return agent.run("run", "--pure", TASK, OPENCODE_DISABLE_MODELS_FETCH="1", npm_config_offline="true")


@pytest.mark.parametrize(
    ("name", "run", "call"),
    [
        ("codex", run_codex, lambda path: hermes_call("exec_command", cmd=f"cat {path}", login=False)),
        ("claude", run_claude, lambda path: hermes_call("Read", file_path=path)),
        ("opencode", run_opencode, lambda path: hermes_call("read", filePath=path)),
    ],
    ids=["codex", "claude", "opencode"],
)
def test_agent_completes_a_tool_loop_and_its_second_request_hits_the_prefix_cache(request, tmp_path, name, run, call):
    agent = Agent(name, tmp_path)
    llm = request.getfixturevalue("llm")
    llm.turns, llm.call = [], call(str(agent.project / "note.txt"))
    with LiveServer(llm) as server:
        assert ANSWER in run(agent, server)
    (first, _), (second, cached_before) = llm.turns
    assert TASK in first.text and THOUGHT in second.text and NOTE in second.text
    cached = llm.stats().cached_prompt_tokens_total - cached_before
    print(f"{name}: {len(first.token_ids)} tokens, then {len(second.token_ids)} with {cached} cached")
    assert cached >= len(first.token_ids) - 2 * PAGE_TOKENS


def test_keep_alives_outlast_codexs_idle_timeout(tmp_path, monkeypatch):
    agent, llm = Agent("codex", tmp_path), ScriptedLLM()
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.1)
    llm.max_model_len = 1 << 17
    llm.say(ANSWER, after_seconds=5)
    provider = ["stream_idle_timeout_ms=2000", "stream_max_retries=0"]
    with LiveServer(llm) as server:
        assert ANSWER in run_codex(agent, server, *(f"--config=model_providers.jaxinfer.{each}" for each in provider))
    assert len(llm.streams) == 1
