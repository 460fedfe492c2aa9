"""An engine that says what it is told to, for replies that no small model would choose to give."""

import asyncio
import json
import time
from types import SimpleNamespace

from jaxinfer.engine.outputs import CompletionOutput, EngineStats, Logprob, RequestMetrics, RequestOutput
from jaxinfer.text.incremental import Detokenizer
from jaxinfer.text.prompt import PromptReader
from tests.text.helpers import byte_tokenizer

GIB = 1 << 30
PLAN = {
    "max_model_len": 4096,
    "devices": [
        {
            "name": name,
            "budget_bytes": 20 * GIB,
            "weights_bytes": 10 * GIB,
            "kv_cache_bytes": 4 * GIB,
            "state_bytes": 0,
            "workspace_bytes": GIB,
            "total_bytes": 15 * GIB,
        }
        for name in ("GPU 0", "GPU 1")
    ],
    "host": {"budget_bytes": 32 * GIB, "weights_bytes": 0, "total_bytes": 2 * GIB},
    "disk": {"weights_bytes": 0, "checkpoint_bytes": 0, "table_bytes": 0},
    "vision": None,
    "adapters": [],
    "notes": [],
}


def hermes_call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


class ScriptedLLM:
    adapter_names = ()
    model_name = "scripted"
    max_model_len = 4096
    pooling = SimpleNamespace(require_generation=lambda: None)
    plan = SimpleNamespace(
        to_json=lambda: PLAN,
        context_flags=lambda tokens: None,
        layout=SimpleNamespace(request_bytes=256 << 20, template_workers=3),
    )

    def __init__(self, tokenizer=None):
        self.tokenizer = tokenizer or byte_tokenizer()
        self.vocab_rows = self.tokenizer.vocab_size
        self.failure = None
        self.streams = []
        self.say("Hello")

    def say(self, text, *, then_wait=False, rest="", logprob=-0.5, after_seconds=0):
        """With `then_wait`, a request stays open between its text and the `rest` until it is released or aborted."""
        self._script = SimpleNamespace(
            text=text, then_wait=then_wait, rest=rest, logprob=logprob, after_seconds=after_seconds
        )

    async def submit(self, prompt, params, *, caller=None, lora_request=None):
        self.streams.append(ScriptedStream(self, prompt.token_ids, params, self._script))
        return self.streams[-1]

    @property
    def prompt_reader(self):
        return PromptReader(lambda: self.tokenizer, self.max_model_len)

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.streams[-1].prompt_token_ids)

    def stats(self):
        running = sum(not stream.is_closed for stream in self.streams)
        tokens = sum(stream.tokens_read for stream in self.streams)
        return EngineStats(requests_running=running, kv_cache_usage_ratio=running / 4, generation_tokens_total=tokens)

    async def wait_for_failure(self):
        while not self.failure:
            await asyncio.sleep(0.02)
        return self.failure


class ScriptedStream:
    unread_entries = 0
    grammar_bytes = 0
    error = None
    """Set while the stream waits, it is raised."""

    def __init__(self, llm, prompt_token_ids, params, script):
        self.prompt_token_ids = prompt_token_ids
        self.params = params
        self.tokens_read = 0
        self.is_closed = False
        self.is_released = not script.then_wait
        self._outputs = self._play(llm.tokenizer, script)

    def abort(self):
        self.is_closed = True

    def ask_for_whole(self):
        pass

    def __aiter__(self):
        return self

    def __anext__(self):
        return anext(self._outputs)

    async def result(self):
        first, *rest = [output async for output in self]
        for output in rest:
            for choice, later in zip(first.outputs, output.outputs, strict=True):
                choice.extend(later)
        first.finished = True
        return first

    async def _play(self, tokenizer, script):
        opening = tokenizer.encode(script.text)
        token_ids = [*opening, *tokenizer.encode(script.rest, add_special_tokens=False), tokenizer.eos_token_id]
        detokenizer = Detokenizer(tokenizer, skip_special_tokens=self.params.skip_special_tokens)
        await asyncio.sleep(script.after_seconds)
        times = RequestMetrics(time.monotonic(), time.monotonic())
        for token_id in token_ids:
            await asyncio.sleep(0)
            is_end = token_id == tokenizer.eos_token_id
            while self.tokens_read == len(opening) and not self.is_released:
                if self.error:
                    raise self.error
                await asyncio.sleep(0.01)
            self.tokens_read += 1
            finish = "stop" if is_end else "length" if self.tokens_read == self.params.max_tokens else None
            text = "" if is_end else detokenizer.push(token_id)
            scores = None if self.params.logprobs is None else [{token_id: Logprob(script.logprob, 1)}]
            choices = [
                CompletionOutput(index, text, [token_id], scores and list(scores), finish_reason=finish)
                for index in range(self.params.n)
            ]
            times.finished_time = time.monotonic() if finish else None
            yield RequestOutput("scripted", None, self.prompt_token_ids, None, choices, bool(finish), 16, times)
            if finish:
                return
