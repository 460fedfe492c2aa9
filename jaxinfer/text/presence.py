"""Checks that a rendered prompt holds every message's text, every call and every tool, in time linear in its length."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxinfer.text.image_parts import split_at_images

SOURCES = "jaxinfer_sources"
"""The key under which a message lists the `Source`s that it was made of. Templates never see it."""

MARKER = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_ ]{3,40}\]|/(?:think|no_?think|system_override)\b")
"""What a template may take for markup of its own, and act on or remove."""

HIDDEN = f"JAXINFER{secrets.token_hex(4)}"
"""Put inside a marker, it keeps a template from seeing it."""

_REASONING_OPENER = re.compile(r"<(?:\w+:)?think\w*>|\[THINK\]|<\|START_THINKING\|>|<\|channel>")
_REASONING_CLOSER = re.compile(
    r"</(?:\w+:)?think\w*>|\[/THINK\]|<\|END_THINKING\|>|<channel\|>|\[BEGIN FINAL RESPONSE\]"
)
# Templates trim a text, change its line ends, and write it as JSON or HTML. None of that changes these runs.
_PLAIN_RUN = re.compile(rf"""{MARKER.pattern}|([^\x00-\x1f\x7f"'\\<>&\[/]+)""")
_UNICODE_ESCAPE = re.compile(r"(?<!\\)\\+u(?:(d[89ab][0-9a-f]{2})\\+u(d[c-f][0-9a-f]{2})|([0-9a-f]{4}))")


class Source(NamedTuple):
    """A message as the client sent it."""

    position: int
    text: str


def with_sources(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """A template may put markup around an image, so the texts on either side of one are sought apart."""
    return [
        {**each, SOURCES: [Source(index, text) for text in split_at_images(split_reasoning(each)[1])]}
        for index, each in enumerate(messages)
    ]


def split_reasoning(message: Mapping[str, Any]) -> tuple[str, str]:
    """The reasoning that opens an assistant's content, markers included, and the rest. Templates may drop the first."""
    content = message["content"]
    if message["role"] != "assistant":
        return "", content
    opener, closer = _REASONING_OPENER.search(content), _REASONING_CLOSER.search(content)
    if opener and not content[: opener.start()].strip():
        end = closer.end() if closer else len(content)
    elif closer and "reasoning_content" not in message and not (opener and opener.start() < closer.start()):
        end = closer.end()  # The prompt had opened the thought.
    else:
        end = 0
    return content[:end], content[end:]


def missing_message(prompt: str, messages: Sequence[Mapping[str, Any]]) -> int | None:
    """The client's index of the first message whose text or calls are not in their place.

    Each is sought from where the one before it ended, so a short text is not mistaken for an earlier one.
    """
    prompt = _unescaped(prompt)
    position = latest = 0
    in_opening = True
    for message in messages:
        if in_opening and message["role"] != "system":
            position, in_opening = 0, False  # Some templates move the system prompt to the end.
        start = position
        for latest, text in message.get(SOURCES, ()):
            if (position := _end_of(text, prompt, position)) < 0:
                return latest
        if "tool_calls" in message:
            position = start  # The text may come before the calls, after them, or after their results.
            for call in message["tool_calls"]:
                if (position := _end_of(call["function"]["name"], prompt, position)) < 0:
                    return latest
    return None


def missing_tool(prompt: str, tools: Sequence[Mapping[str, Any]]) -> int | None:
    """The index of the first tool whose name or description is not there."""
    prompt = _unescaped(prompt)
    for key in ("name", "description"):
        position = 0
        for index, tool in enumerate(tools):
            if (position := _end_of(str(tool["function"][key]), prompt, position)) < 0:
                return index
    return None


def _end_of(text: str, prompt: str, position: int) -> int:
    text = _unescaped(text.replace(HIDDEN, "")).rstrip()
    for number, (offset, run) in enumerate(_plain_runs(text)):
        if (position := prompt.find(run, position)) < 0:
            return -1
        if number == 0:  # Most often the rest follows as it is, or as JSON writes it.
            for write in (str, _as_json):
                if prompt.startswith(written := write(text[offset:]), position):
                    return position + len(written)
        position += len(run)
    return position


def _as_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _plain_runs(text: str) -> Iterator[tuple[int, str]]:
    for match in _PLAIN_RUN.finditer(text):
        if run := (match[1] or "").strip():
            yield match.start() + match[1].index(run), run


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        return bytes.fromhex("".join(escape.groups(""))).decode("utf-16-be", errors="replace")

    return _UNICODE_ESCAPE.sub(character, text) if "\\u" in text else text
