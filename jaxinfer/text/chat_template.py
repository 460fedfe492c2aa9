"""Renders a conversation as transformers does, in a process whose time and memory are limited."""

import atexit
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.text.messages import normalize_messages, with_reasoning_for

CPU_SECONDS = 5
MEMORY_BYTES = 512 << 20
MAX_PROMPT_CHARS = 32 << 20

ROLES = ("system", "user", "assistant", "tool")
_MAX_ROLES_CHECKED = 8  # each costs a search of the prompt
END_OF_MESSAGE = "JAXINFER_MESSAGE_ENDS_HERE "
_idle_workers: queue.LifoQueue[subprocess.Popen[bytes]] = queue.LifoQueue()
_parents_workers: list[queue.LifoQueue[subprocess.Popen[bytes]]] = []


class TemplateRefusalError(RequestError):
    """The template raised, as opposed to running out of time."""


def choose_template(templates: Mapping[str, str], *, with_tools: bool) -> str | None:
    return templates["tool_use"] if with_tools and "tool_use" in templates else templates.get("default")


@lru_cache(maxsize=8)
def reads_tools(template: str) -> bool:
    """Whether it uses the variable. The word alone may be prose, or a field of a message, as in Phi-4-mini's."""
    if "tools" not in template:
        return False
    import jinja2

    try:
        tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(template) if kind != "whitespace"]
    except jinja2.TemplateSyntaxError:
        return True  # rendering it will say what is wrong
    return any(token == ("name", "tools") and before != ("operator", ".") for before, token in pairwise(tokens))


def render_chat(
    templates: Mapping[str, str],
    special_tokens: Mapping[str, str],
    messages: Sequence[Mapping[str, Any]],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> str:
    """With `continue_final_message` the prompt ends inside the last message, and no new turn is opened."""
    template = require_template(choose_template(templates, with_tools=bool(tools)))
    conversation = with_reasoning_for(template, normalize_messages(messages))
    if continue_final_message:
        conversation[-1]["content"] += END_OF_MESSAGE
    variables = {
        **special_tokens,
        **(chat_template_kwargs or {}),
        "messages": conversation,
        "tools": tools or None,
        "add_generation_prompt": add_generation_prompt and not continue_final_message,
    }
    text = run_template(template, variables)
    _check_roles(conversation, template, text)
    return cut_at_end_of_message(text) if continue_final_message else text


def require_template(template: str | None) -> str:
    if not template:
        raise RequestError("This model has no chat template. Give one with --chat-template, or send a plain prompt.")
    return template


def run_template(template: str, variables: Mapping[str, Any]) -> str:
    """The variables reach the template as they are, unless it would drop a text that is not in a list of parts."""
    if _takes_only_parts(template):
        variables = {**variables, "messages": list(map(_with_text_as_part, variables["messages"]))}
    return _render(template, {"documents": None, **variables})


def _with_text_as_part(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


@lru_cache(maxsize=8)
def _takes_only_parts(template: str) -> bool:
    """As SmolVLM's does."""

    def shows(message: Mapping[str, Any]) -> bool:
        with contextlib.suppress(TemplateRefusalError):
            return END_OF_MESSAGE.strip() in _render(template, {"messages": [message]})
        return False

    plain = {"role": "user", "content": END_OF_MESSAGE}
    return "image" in template and not shows(plain) and shows(_with_text_as_part(plain))


def _check_roles(conversation: Sequence[Mapping[str, Any]], template: str, text: str) -> None:
    """Many templates pass over a role that they do not know, and the model would answer without that message."""
    unusual = {message["role"]: index for index, message in enumerate(conversation) if message["role"] not in ROLES}
    for role, index in islice(unusual.items(), _MAX_ROLES_CHECKED):
        is_known = f'"{role}"' in template or f"'{role}'" in template
        if not is_known and conversation[index]["content"].strip() not in text:
            raise RequestError(unknown_role(f"messages[{index}]", role))


def unknown_role(where: str, role: str) -> str:
    return (
        f"{where} has the role {role!r:.40}, which this model's chat template leaves out. "
        f"Use one of {', '.join(ROLES)}."
    )


def cut_at_end_of_message(text: str) -> str:
    before, marker, after = text.rpartition(END_OF_MESSAGE.strip())
    if not marker:
        raise RequestError("The chat template leaves out the last message, so it cannot be continued.")
    # A template that trimmed the marker's space would have trimmed the message's too.
    return before if after.startswith(" ") else before.rstrip()


def _render(template: str, variables: Mapping[str, Any]) -> str:
    try:
        request = json.dumps({"template": template, "variables": variables}).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"Messages, tools and template arguments must be plain JSON data: {error}.") from None
    worker = _take_worker()
    assert worker.stdin and worker.stdout
    line = b""
    try:
        with contextlib.suppress(BrokenPipeError):
            worker.stdin.write(request)
            worker.stdin.flush()
            line = worker.stdout.readline()
    finally:
        if answered := line.endswith(b"\n"):
            _idle_workers.put(worker)
        else:
            _stop(worker)
    if not answered:
        too_slow = worker.returncode == -signal.SIGPROF
        cause = f"it ran for more than {CPU_SECONDS} seconds" if too_slow else "its process ran out of memory or died"
        raise RequestError(f"The chat template failed: {cause}.")
    reply = json.loads(line)
    if "error" in reply:
        raise TemplateRefusalError(f"The chat template failed: {reply['error']}")
    return reply["text"]


def _take_worker() -> subprocess.Popen[bytes]:
    """There are as many workers as there have been threads rendering at once."""
    with contextlib.suppress(queue.Empty):
        while (worker := _idle_workers.get_nowait()).poll() is not None:
            _stop(worker)
        return worker
    script = Path(__file__).with_name("template_worker.py")
    return subprocess.Popen(
        [sys.executable, "-P", script, *map(str, (CPU_SECONDS, MEMORY_BYTES, MAX_PROMPT_CHARS))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the parent; the worker ends when its input does
    )


def _stop(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()


def _forget_idle_workers() -> None:
    """A forked child starts its own. The parent's are kept referenced, since collecting them would warn."""
    global _idle_workers
    _parents_workers.append(_idle_workers)
    _idle_workers = queue.LifoQueue()


os.register_at_fork(after_in_child=_forget_idle_workers)


@atexit.register
def _stop_idle_workers() -> None:
    with contextlib.suppress(queue.Empty):
        while True:
            _stop(_idle_workers.get_nowait())
