"""Runs a file of prompts, and writes each result as soon as those before it are written."""

import json
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TextIO

from jaxinfer.cli.command import Invocation
from jaxinfer.cli.loading import load, open_model, shown_plan
from jaxinfer.cli.prompt_file import Line, Request, read_lines, read_request
from jaxinfer.cli.text_files import STANDARD_STREAM
from jaxinfer.engine.llm import LLM
from jaxinfer.engine.outputs import RequestOutput
from jaxinfer.engine.sampling_params import SamplingParams
from jaxinfer.errors import EngineError, JaxinferError, RequestError, UsageError
from jaxinfer.planner.problem import Job
from jaxinfer.text.prompt import PromptReader

# Requests in flight, per sequence that can run: enough that one long answer leaves the engine busy.
_QUEUE_DEPTH = 8
_REPORT_EVERY_SECONDS = 10

logger = logging.getLogger(__name__)


def run_batch(invocation: Invocation, source: str, target: str | None, params: SamplingParams, *, as_chat: bool) -> int:
    lines, options = read_lines(source), invocation.engine
    _check_target(source, target)
    checkpoint = open_model(invocation.model, options)
    tokenizer = checkpoint.load_tokenizer()
    prompts, requests = PromptReader(lambda: tokenizer), {}
    for line in lines:
        try:
            requests[line] = read_request(line, prompts, params, as_chat=as_chat)
        except RequestError as error:
            _report(line, error)
    if not requests:
        raise UsageError(f"No line of {source} can be run.")

    job = Job(
        sequences=sum(request.params.n for request in requests.values()),
        prompt_tokens=tuple({len(request.prompt.token_ids) for request in requests.values()}),
        answer_tokens=max(request.params.max_tokens or 0 for request in requests.values()),
    )
    indexes = {line: index for index, line in enumerate(lines)}
    written, reported_at = 0, time.monotonic()
    with load(shown_plan(checkpoint, options, job), options, warm_up=False) as llm, _opened(target) as output:
        for line, result in _results(llm, requests):
            print(_json_line(indexes[line], requests[line], result), file=output, flush=True)
            written += 1
            if time.monotonic() - reported_at >= _REPORT_EVERY_SECONDS:
                reported_at = time.monotonic()
                logger.info("%d of %d prompts are done.", written, len(lines))
    if written < len(lines):
        logger.error("%d of %d lines failed; the results of the others are written.", len(lines) - written, len(lines))
    return 0 if written == len(lines) else UsageError.exit_status


def _results(llm: LLM, requests: dict[Line, Request]) -> Iterator[tuple[Line, RequestOutput]]:
    waiting = deque(requests.items())
    running: deque[tuple[Line, Any]] = deque()
    while waiting or running:
        has_room = len(running) < _QUEUE_DEPTH * llm.plan.layout.max_num_seqs
        try:
            if waiting and has_room:
                line, request = waiting.popleft()
                running.append((line, llm.submit(request.prompt, request.params)))
            else:
                line, stream = running.popleft()
                yield line, stream.result()
        except RequestError as error:
            _report(line, error)
        except EngineError as error:
            if llm.failure:
                raise
            _report(line, error)


def _json_line(index: int, request: Request, result: RequestOutput) -> str:
    choices = [{"text": choice.text, "finish_reason": choice.finish_reason} for choice in result.outputs]
    record = {"index": index} | request.echoed | choices[0] | ({"choices": choices} if len(choices) > 1 else {})
    counts = {
        "prompt_tokens": len(result.prompt_token_ids),
        "completion_tokens": sum(len(choice.token_ids) for choice in result.outputs),
    }
    return json.dumps(record | counts)


def _report(line: Line, error: JaxinferError) -> None:
    logger.error("%s %d: %s", line.unit, line.number, error)


def _check_target(source: str, target: str | None) -> None:
    """Before the model loads, and without emptying the file: a run that fails to start must not cost old results."""
    if target in (None, STANDARD_STREAM):
        return
    assert target is not None
    if os.path.isfile(target) and os.path.isfile(source) and os.path.samefile(source, target):
        raise UsageError(f"--output {target} would overwrite the prompts. Name another file.")
    folder = os.path.dirname(target) or "."
    if os.path.isdir(target) or not os.access(target if os.path.exists(target) else folder, os.W_OK):
        raise UsageError(f"--output: cannot write {target}. Name a file in a folder that exists and is writable.")


def _opened(target: str | None) -> AbstractContextManager[TextIO]:
    return open(target, "w", encoding="utf-8") if target and target != STANDARD_STREAM else nullcontext(sys.stdout)
