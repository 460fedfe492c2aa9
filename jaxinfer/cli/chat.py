"""`jaxinfer chat`: a conversation in the terminal."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from jaxinfer.cli.command import Command, Invocation
from jaxinfer.cli.loading import load, open_model, shown_plan
from jaxinfer.cli.sampling import SamplingOptions
from jaxinfer.cli.standard_streams import require_stdin, require_stdout
from jaxinfer.errors import RequestError
from jaxinfer.options import EngineOptions, Options, option

if TYPE_CHECKING:
    from jaxinfer.engine.llm import LLM
    from jaxinfer.engine.sampling_params import SamplingParams

Messages = list[dict[str, Any]]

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

    with load(shown_plan(checkpoint, options, Job(may_have_images=True)), options, warm_up=False) as llm:
        logger.info("/clear starts a new conversation; /exit or Ctrl-D leaves.")
        if llm.prompt_reader.images:
            logger.info("/image FILE adds an image to the next message.")
        turns: Messages = []
        images: Messages = []
        for text in _user_lines():
            if text in _LEAVING:
                break
            try:
                if text == "/clear":
                    turns, images = [], []
                elif text.split()[0] == "/image":
                    images.append(_image_part(llm, text.removeprefix("/image")))
                else:
                    content, images = [*images, text] if images else text, []
                    turns = _answer(llm, opening, [*turns, {"role": "user", "content": content}], params)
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


def _image_part(llm: "LLM", typed: str) -> dict[str, Any]:
    """A file that is dropped on a terminal comes in quotes, or with its spaces escaped."""
    from jaxinfer.images.limits import MAX_IMAGE_BYTES
    from jaxinfer.text.messages import SENT_AS

    if not (name := typed.strip()):
        raise RequestError("Name the file: /image FILE")
    if not os.path.isfile(path := os.path.expanduser(name)):
        path = os.path.expanduser(name.strip("'\"").replace("\\ ", " "))
    if not os.path.isfile(path):
        raise RequestError(f"There is no file {name}.")
    try:
        with open(path, "rb") as file:
            part = {"type": "image", "image": file.read(MAX_IMAGE_BYTES + 1), SENT_AS: name}
    except OSError as error:
        raise RequestError(f"Cannot read {name}: {error.strerror}.") from None
    llm.prepare_chat([{"role": "user", "content": [part]}])  # A bad one is refused now, and costs no message.
    return part


def _answer(llm: "LLM", opening: Messages, turns: Messages, params: "SamplingParams") -> Messages:
    """Streams the reply, and returns the turns with it. The oldest are dropped when the context is nearly full."""
    from jaxinfer.text.prompt import conversation_of

    room = llm.max_model_len - llm.max_model_len // _ANSWER_SHARE
    kept = turns
    reader = replace(llm.prompt_reader, max_model_len=None)
    while len((prompt := reader.encode(conversation_of([*opening, *kept]))).token_ids) > room and len(kept) > 1:
        kept = kept[2:]
    pieces = llm.stream(replace(prompt, turn=None), params)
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
