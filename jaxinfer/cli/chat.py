"""`jaxinfer chat`: a conversation in the terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxinfer.cli.command import Command, Invocation
from jaxinfer.cli.loading import load, open_model, shown_plan
from jaxinfer.cli.sampling import SamplingOptions
from jaxinfer.cli.standard_streams import require_stdin, require_stdout
from jaxinfer.errors import RequestError
from jaxinfer.options import EngineOptions, Options, option

if TYPE_CHECKING:
    from jaxinfer.engine.llm import LLM
    from jaxinfer.engine.sampling_params import SamplingParams

Messages = list[dict[str, str]]

_LEAVING = ("/exit", "/quit", "/bye")
_ANSWER_SHARE = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChatOptions(Options):
    system_prompt: str | None = option(None, str, "TEXT", "The system message that opens the conversation.")


def run(invocation: Invocation) -> None:
    from jaxinfer.engine.sampling_params import SamplingParams
    from jaxinfer.planner.problem import Job

    if not invocation.engine.node_rank:
        require_stdin()
        require_stdout()
    options, system_prompt = invocation.engine, invocation.options(ChatOptions).system_prompt
    params = SamplingParams(**invocation.options(SamplingOptions).keywords())
    opening: Messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    checkpoint = open_model(invocation.model, options)
    # A model that cannot chat is refused before it loads.
    checkpoint.load_tokenizer().encode_chat([*opening, {"role": "user", "content": "Hi"}])

    with load(shown_plan(checkpoint, options, Job()), options, warm_up=False) as llm:
        logger.info("/clear starts a new conversation; /exit or Ctrl-D leaves.")
        turns: Messages = []
        for text in _user_lines():
            if text in _LEAVING:
                break
            try:
                turns = (
                    []
                    if text == "/clear"
                    else _answer(llm, opening, [*turns, {"role": "user", "content": text}], params)
                )
            except RequestError as error:
                logger.error("%s", error)


def _user_lines() -> Iterator[str]:
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` its editing and history)
    while True:
        try:
            text = input("\n> " if at_terminal else "").removeprefix("\ufeff").strip()
        except EOFError:
            return
        except UnicodeDecodeError:
            logger.error("That is not %s text.", sys.stdin.encoding)
            continue
        if text:
            yield text


def _answer(llm: "LLM", opening: Messages, turns: Messages, params: "SamplingParams") -> Messages:
    """Streams the reply, and returns the turns with it. The oldest are dropped when the context is nearly full."""
    room = llm.max_model_len - llm.max_model_len // _ANSWER_SHARE
    kept = turns
    while len(token_ids := llm.encode_chat([*opening, *kept])) > room and len(kept) > 1:
        kept = kept[2:]
    pieces = llm.stream(token_ids, params)
    reply = ""
    for piece in pieces:
        print(piece.text, end="", flush=True)
        reply += piece.text
    print(flush=True)
    if len(kept) < len(turns):
        logger.warning(
            "The context is full, so the model no longer sees the %d oldest messages.", len(turns) - len(kept)
        )
    return [*kept, {"role": "assistant", "content": reply}]


COMMAND = Command(run, (ChatOptions, SamplingOptions, EngineOptions))
