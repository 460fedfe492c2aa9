"""Learns what a chat template refuses, drops or moves, by rendering small conversations once."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from jaxinfer.text.chat_template import TemplateRefusalError
from jaxinfer.text.messages import normalize_messages
from jaxinfer.text.presence import with_sources
from jaxinfer.text.rearrange import Message
from jaxinfer.text.repairs import LeftOutError, Rendering, Repair
from jaxinfer.text.tokenizer import Tokenizer

_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key"}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "Probes it", "parameters": _PARAMETERS}}
# A template that prints arguments or parts as they come expects a string in their place.
_PRINTED_OBJECT = re.compile(r"""'probe_key': 'probe-|["']thinking["']: ["']probe-""")
_INLINE = Repair.INLINE_CALLS | Repair.INLINE_RESULTS


class _Probe(NamedTuple):
    shapes: str
    """Conversations, each a word with a letter for each message, as `_message` reads them."""
    remedies: Sequence[Repair]
    """Mildest first. The first with which every conversation reaches the prompt, in order, is kept."""


_CALL_FORMS = (Repair.ARGUMENTS_AS_TEXT, Repair.NULL_BESIDE_CALLS, Repair.ARGUMENTS_AS_TEXT | Repair.NULL_BESIDE_CALLS)
_PROBES = (
    _Probe(
        "u",
        [
            Repair.EMPTY_TOOLS,
            Repair.TOOLS_AS_TEXT,
            Repair.DESCRIBE_TOOLS,
            Repair.DESCRIBE_TOOLS | Repair.EMPTY_TOOLS,
        ],
    ),
    _Probe("su", [Repair.NO_SYSTEM]),
    _Probe("suau", [Repair.PIN_SYSTEM]),
    _Probe("uuau uauu", [Repair.JOIN_USERS]),
    _Probe("uaau", [Repair.JOIN_ASSISTANTS]),
    _Probe("ssu", [Repair.ONE_SYSTEM]),
    _Probe("susau suasu uasau", [Repair.NO_LATE_SYSTEM, Repair.NO_LATE_SYSTEM | Repair.JOIN_USERS]),
    _Probe("au sau s", [Repair.USER_FIRST]),
    _Probe("uau uAu Uau Su", [Repair.NO_EMPTY_CONTENT]),
    _Probe(
        "uc1 uc1c1au",
        [
            Repair.SHORT_IDS,
            Repair.IDS_AND_NAMES,
            *_CALL_FORMS,
            *(form | Repair.IDS_AND_NAMES for form in _CALL_FORMS),
            Repair.INLINE_CALLS,
            Repair.INLINE_RESULTS,
            _INLINE,
        ],
    ),
    _Probe("uc1uau", [Repair.NO_USER_AFTER_RESULT]),
    _Probe("uc1sau", [Repair.NO_LATE_SYSTEM]),
    _Probe("unr", [Repair.IDS_AND_NAMES]),
    _Probe("up12au", [Repair.ONE_CALL_PER_TURN]),
    _Probe("up21au", [Repair.RESULTS_IN_ORDER]),
    _Probe("ucuau ucau", [Repair.INLINE_UNANSWERED_CALLS]),
    # A message of its own may look like the end of the task, after which a template drops the reasoning so far.
    _Probe("ut1 ut1au uT1 uk1t1", [Repair.TEXT_BEFORE_CALLS, Repair.TEXT_IN_RESULTS]),
    _Probe("ut1 ut1au uT1", [Repair.TEXT_BEFORE_CALLS, Repair.TEXT_IN_RESULTS, _INLINE]),
    _Probe("utuau uTuau", [Repair.INLINE_UNANSWERED_CALLS]),
    _Probe("u1au u1u1au ua1au uc2au uc11au uc1u1au", [Repair.INLINE_STRAY_RESULTS]),
    _Probe("c1au sc1au", [Repair.USER_FIRST]),
    _Probe("uk1", [Repair.REASONING_AS_PART]),
)


def learn_quirks(tokenizer: Tokenizer, template: str, *, with_tools: bool) -> Repair:
    """What every conversation gets, so that its earlier turns are written in the same way each time."""
    return _learn(template, tuple(tokenizer.special_tokens.items()), with_tools)


@lru_cache(maxsize=16)
def _learn(template: str, special_tokens: tuple[tuple[str, str], ...], with_tools: bool) -> Repair:
    variables = {**dict(special_tokens), "add_generation_prompt": True}
    tools = [_TOOL] if with_tools else []

    def passes(shape: str, repairs: Repair) -> bool:
        messages = [_message(letter, f"probe-{index}-") for index, letter in enumerate(shape)]
        sourced = with_sources(normalize_messages(messages))
        rendering = Rendering(template=template, messages=sourced, tools=tools, write=_write, variables=variables)
        try:
            prompt = rendering.attempt(repairs)
        except (TemplateRefusalError, LeftOutError):
            return False
        if with_tools and "probe_key" not in prompt:  # It names the tools without their parameters.
            return False
        return _is_faithful(prompt, messages, keeps_reasoning="k" in shape, may_move=Repair.PIN_SYSTEM in repairs)

    repairs = Repair.NONE
    for shapes, remedies in _PROBES:
        for remedy in (Repair.NONE, *remedies):
            if all(passes(shape, repairs | remedy) for shape in shapes.split()):
                repairs |= remedy
                break
    if Repair.INLINE_CALLS in repairs and "tool" not in template.replace("tools", ""):
        repairs |= Repair.INLINE_RESULTS  # It prints any role, but the model has never seen this one.
    return repairs


def _message(letter: str, text: str) -> Message:
    def calls(*numbers: int) -> list[Message]:
        return [
            {"id": f"call_{number}", "function": {"name": "probe", "arguments": {"probe_key": f"{text}{number}"}}}
            for number in numbers
        ]

    said, thought = f"{text}said", f"{text}thought"
    roles = {"s": "system", "u": "user", "a": "assistant"}
    by_letter: dict[str, Message] = {
        **{key: {"role": role, "content": said} for key, role in roles.items()},
        **{key.upper(): {"role": role, "content": ""} for key, role in roles.items()},
        **{number: {"role": "tool", "tool_call_id": f"call_{number}", "content": said} for number in "12"},
        "r": {"role": "tool", "content": said},
        "c": {"role": "assistant", "tool_calls": calls(1)},
        "p": {"role": "assistant", "tool_calls": calls(1, 2)},
        "n": {"role": "assistant", "tool_calls": [{"function": calls(1)[0]["function"]}]},
        "t": {"role": "assistant", "tool_calls": calls(1), "content": said},
        "k": {"role": "assistant", "tool_calls": calls(1), "reasoning_content": thought},
        "T": {"role": "assistant", "tool_calls": calls(1), "content": said, "reasoning_content": thought},
    }
    return by_letter[letter]


def _is_faithful(prompt: str, messages: Sequence[Message], *, keeps_reasoning: bool, may_move: bool) -> bool:
    """What the check of every request leaves alone: arguments, reasoning, and the place of the system prompt."""
    if _PRINTED_OBJECT.search(prompt):
        return False
    if messages[0]["role"] == "system" and not may_move:
        users = [each["content"] for each in messages if each["role"] == "user" and each["content"]]
        if users and prompt.find(messages[0]["content"]) > prompt.find(users[0]):
            return False
    return all(text in prompt for text in _details(messages, keeps_reasoning))


def _details(messages: Sequence[Message], keeps_reasoning: bool) -> Iterator[str]:
    for message in messages:
        yield from (call["function"]["arguments"]["probe_key"] for call in message.get("tool_calls", ()))
        if keeps_reasoning:
            yield message.get("reasoning_content", "")


def _write(name: str, arguments: dict[str, Any]) -> str:
    return f"{name} {json.dumps(arguments)}"
