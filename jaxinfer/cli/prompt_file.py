"""Reads a file of prompts, as text or JSONL. A bad line spoils only itself."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from jaxinfer.cli.text_files import is_text, read_text_file
from jaxinfer.engine.sampling_params import SamplingParams, StructuredOutputsParams
from jaxinfer.errors import RequestError, UsageError
from jaxinfer.options import did_you_mean
from jaxinfer.text.prompt import CHAT_KEYWORDS, PreparedPrompt, Prompt, PromptReader, conversation_of
from jaxinfer.units import MIB

_MOST_FILE_BYTES = 256 * MIB
_PROMPT_KEYS = ("prompt", "messages", "prompt_token_ids")
_SETTINGS = tuple(field.name for field in fields(SamplingParams) if "logprobs" not in field.name)
_SERVER_ONLY = ("logprobs", "prompt_logprobs", "top_logprobs", "response_format", "tool_choice")


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    is_json: bool
    unit: str = "line"


@dataclass(frozen=True)
class Request:
    prompt: PreparedPrompt
    params: SamplingParams
    echoed: dict[str, Any]
    """All of the line but its settings, which its result repeats."""


def read_lines(path: str) -> list[Line]:
    """Those that are not blank. The file is JSONL if its name says so, or if its first line is an object.

    A file that is one JSON array is read as if each item were a line.
    """
    content = read_text_file(path, "--input", _MOST_FILE_BYTES)
    if items := _array_items(content, path):
        return [
            Line(number, json.dumps(item, ensure_ascii=False), True, "item") for number, item in enumerate(items, 1)
        ]
    texts = content.split("\n")
    # Files that were joined keep each one's byte order mark.
    numbered = [(number, text.removeprefix("\ufeff")) for number, text in enumerate(texts, start=1)]
    numbered = [(number, text) for number, text in numbered if text.strip()]
    if not numbered:
        raise UsageError(f"--input: {path} holds no prompt.")
    is_json = path.lower().endswith((".jsonl", ".ndjson", ".json")) or _is_object(numbered[0][1])
    return [Line(number, text, is_json) for number, text in numbered]


def _array_items(content: str, path: str) -> list[Any] | None:
    """Text may start with a bracket too, so only a file that is named as JSON has to parse."""
    if not re.match(r"\s*\[", content):
        return None
    is_named = path.lower().endswith(".json")
    try:
        items = json.loads(content)
    except (RecursionError, ValueError) as error:
        if is_named:
            raise UsageError(f"--input: {path} is not a valid JSON array ({error}). Mend it, or give JSONL.") from None
        return None
    return items if is_named or all(isinstance(item, dict | str) for item in items) else None


def read_request(line: Line, prompts: PromptReader, params: SamplingParams, *, as_chat: bool) -> Request:
    if not is_text(line.text):
        raise RequestError("It is not UTF-8 text. Save the file as UTF-8.")
    values = _parse(line.text) if line.is_json else line.text
    values = {"prompt": values} if isinstance(values, str) else values
    if not isinstance(values, dict) or sum(values.get(key) is not None for key in _PROMPT_KEYS) != 1:
        hint = "".join(_hints(values)) if isinstance(values, dict) else ""
        raise RequestError(f"It must be an object with one of {', '.join(_PROMPT_KEYS)}.{hint}")

    if key := next((key for key in _SERVER_ONLY if values.get(key) not in (None, False)), None):
        raise RequestError(f"A file of prompts cannot ask for {key}. Remove it, or use `jaxinfer serve`.")

    settings = {key: values.pop(key) for key in _SETTINGS if key in values}
    if (max_tokens := values.pop("max_completion_tokens", None)) is not None:
        settings["max_tokens"] = max_tokens
    if isinstance(form := settings.get("structured_outputs"), dict):
        try:
            settings["structured_outputs"] = StructuredOutputsParams(**form)
        except TypeError:
            raise RequestError("structured_outputs takes one of json, json_object, regex, choice, grammar.") from None
    params = replace(params, **{key: _whole(value) for key, value in settings.items() if value is not None})
    return Request(prompts.prepare(_prompt_of(values, as_chat)), params, values)


def _prompt_of(values: dict[str, Any], as_chat: bool) -> Prompt:
    keywords = {key: values[key] for key in CHAT_KEYWORDS if values.get(key) is not None}
    prompt, messages = values.get("prompt"), values.get("messages")
    if not isinstance(prompt, str | None):
        raise RequestError("prompt must be a string.")
    if prompt is not None and as_chat:
        messages = [{"role": "user", "content": prompt}]
    if messages is not None:
        return conversation_of(messages, **keywords)
    if keywords:
        raise RequestError(f"{next(iter(keywords))} is for a chat. Give messages, or a prompt and --chat.")
    if prompt is not None:
        return prompt
    token_ids = _whole(values["prompt_token_ids"])
    if not isinstance(token_ids, list) or not all(type(token_id) is int for token_id in token_ids):
        raise RequestError("prompt_token_ids must be a list of token ids.")
    return token_ids


def _whole(value: Any) -> Any:
    """pandas writes 2 as 2.0 in a column that has gaps."""
    numbers = value if isinstance(value, list) else [value]
    numbers = [int(each) if isinstance(each, float) and each.is_integer() else each for each in numbers]
    return numbers if isinstance(value, list) else numbers[0]


def _hints(values: dict[str, Any]) -> Iterator[str]:
    return (did_you_mean(key.lower(), _PROMPT_KEYS) for key in values if key not in _PROMPT_KEYS)


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise RequestError(f"It is not valid JSON: {error.msg} at column {error.colno}.") from None
    except (RecursionError, ValueError):
        raise RequestError("Its JSON is nested too deeply, or holds too long a number.") from None


def _is_object(text: str) -> bool:
    try:
        return isinstance(_parse(text), dict)
    except RequestError:
        return False
