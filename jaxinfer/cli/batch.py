"""Runs a file of prompts, and writes each result as soon as those before it are written."""

import json
import logging
import random
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxinfer.cli import result_file
from jaxinfer.cli.command import Invocation
from jaxinfer.cli.input_lines import Input, Line
from jaxinfer.cli.loading import load, open_model, shown_plan
from jaxinfer.cli.prompt_file import LineReader, Request, failure_of
from jaxinfer.cli.result_file import ForeignResultsError, Progress
from jaxinfer.cli.text_files import STANDARD_STREAM
from jaxinfer.engine.llm import LLM
from jaxinfer.engine.sampling_params import SamplingParams
from jaxinfer.engine.streams import Stream
from jaxinfer.errors import EngineError, JaxinferError, RequestError, UsageError
from jaxinfer.planner.problem import Job
from jaxinfer.text.prompt import PromptReader

# Requests in flight, per sequence that can run: enough that one long answer leaves the engine busy.
_QUEUE_DEPTH = 8
# Beyond one request per sequence, long prompts wait in the file and not in memory.
_MOST_QUEUED_TOKENS = 1 << 17
_REPORT_EVERY_SECONDS = 10

logger = logging.getLogger(__name__)


class _Survey(NamedTuple):
    job: Job
    lines: int
    last_runnable: int
    """An index."""


@dataclass(frozen=True)
class _Started:
    line: Line
    outcome: tuple[Request, Stream] | JaxinferError
    tokens: int = 0


def run_batch(
    invocation: Invocation, source: str, target: str | None, params: SamplingParams, *, as_chat: bool, resumes: bool
) -> int:
    given, options, target = Input(source), invocation.engine, target or STANDARD_STREAM
    if target != STANDARD_STREAM:
        result_file.check_target(source, target, resumes=resumes)
    lines, done = given.lines(), Progress()
    if resumes and result_file.has_results(target):
        done = result_file.read_progress(target, filter(None, lines))
        logger.info("%s has the results of the first %d prompts.", target, done.lines)

    checkpoint = open_model(invocation.model, options)
    tokenizer = checkpoint.load_tokenizer()
    reader = LineReader(PromptReader(lambda: tokenizer), params, checkpoint.name, as_chat=as_chat)
    survey = _survey(given, reader) if given.can_repeat else None
    keeps_old = not resumes and result_file.has_results(target) and not _is_finished(target, given, survey)
    opened = result_file.opened(target, replace(done) if resumes else None, keeps_old=keeps_old)

    if survey and done.lines == survey.lines and options.nnodes == 1:
        with opened:  # That drops a torn line, and nothing is left for the model to do.
            return _exit_status(done)
    plan, reported_at = shown_plan(checkpoint, options, survey and survey.job, is_command=True), time.monotonic()
    with load(plan, options, warm_up=False) as llm, opened as output:
        runner = _Runner(llm, reader, _seeds(options.seed, done.lines), reports_bad_lines=not survey)
        for record, is_success in runner.results(lines):
            if record:
                output.write(json.dumps(record) + "\n")
                output.flush()
            done.lines, done.successes = done.lines + 1, done.successes + is_success
            if time.monotonic() - reported_at >= _REPORT_EVERY_SECONDS:
                reported_at = time.monotonic()
                logger.info("%d%s prompts are done.", done.lines, f" of {survey.lines}" if survey else "")
    return _exit_status(done)


def _survey(given: Input, reader: LineReader) -> _Survey:
    """A first pass, which keeps no line. It covers finished ones too, so that a resumed run gets the same plan."""
    sequences, lengths, answer_tokens, last_runnable = 0, set(), 0, -1
    for line in filter(None, given.lines()):
        try:
            request = reader.read(line)
        except RequestError as error:
            _report(line, error)
            continue
        sequences, last_runnable = sequences + request.params.n, line.index
        lengths.add(len(request.prompt.token_ids))
        answer_tokens = max(answer_tokens, request.params.max_tokens or 0)
    if not sequences:
        raise UsageError(f"No line of {given.path} can be run.")
    return _Survey(Job(sequences, tuple(lengths), answer_tokens), line.index + 1, last_runnable)


def _is_finished(target: str, given: Input, survey: _Survey | None) -> bool:
    if survey is None:
        return False
    try:
        return result_file.read_progress(target, filter(None, given.lines())).lines > survey.last_runnable
    except ForeignResultsError:
        return False


def _seeds(seed: int | None, skipped: int) -> Iterator[int]:
    """One for each line, so that a line draws the same tokens wherever its run began."""
    generator = random.Random(seed)
    for _ in range(skipped):
        generator.getrandbits(64)
    while True:
        yield generator.getrandbits(64)


def _exit_status(done: Progress) -> int:
    if failures := done.lines - done.successes:
        logger.error("%d of %d lines failed; the results of the others are written.", failures, done.lines)
    return UsageError.exit_status if failures else 0


class _Runner:
    """Keeps the engine supplied, and holds no more of the input than that takes."""

    def __init__(self, llm: LLM, reader: LineReader, seeds: Iterator[int], *, reports_bad_lines: bool) -> None:
        self._llm, self._reader, self._seeds = llm, reader, seeds
        self._reports_bad_lines = reports_bad_lines
        self._started: deque[_Started] = deque()
        self._tokens = 0

    def results(self, lines: Iterable[Line | None]) -> Iterator[tuple[dict[str, Any] | None, bool]]:
        """For each line in order, what to write if anything, and whether it succeeded."""
        for line in lines:
            if line:
                self._started.append(self._start(line))
                self._tokens += self._started[-1].tokens
            elif self._started:
                yield self._finish()
            while self._is_full():
                yield self._finish()
        while self._started:
            yield self._finish()

    def _is_full(self) -> bool:
        count, sequences = len(self._started), self._llm.plan.layout.max_num_seqs
        return count >= _QUEUE_DEPTH * sequences or (count > sequences and self._tokens > _MOST_QUEUED_TOKENS)

    def _start(self, line: Line) -> _Started:
        seed, request = next(self._seeds), None
        try:
            request = self._reader.read(line)
            params = replace(request.params, seed=seed) if request.params.seed in (None, -1) else request.params
            return _Started(line, (request, self._llm.submit(request.prompt, params)), len(request.prompt.token_ids))
        except RequestError as error:
            if request or self._reports_bad_lines:
                _report(line, error)
            return _Started(line, error.with_traceback(None))

    def _finish(self) -> tuple[dict[str, Any] | None, bool]:
        started = self._started.popleft()
        self._tokens -= started.tokens
        if isinstance(started.outcome, JaxinferError):
            return failure_of(started.line, started.outcome), False
        request, stream = started.outcome
        try:
            return request.write(stream.result()), True
        except (EngineError, RequestError) as error:
            if self._llm.failure:
                raise
            _report(started.line, error)
            return failure_of(started.line, error), False


def _report(line: Line, error: JaxinferError) -> None:
    logger.error("%s %d: %s", line.unit, line.number, error)
