"""Renders known replies with a chat template, and cuts out of each rendering the part that the model would write."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxinfer.text.chat_template import TemplateRefusalError, run_template
from jaxinfer.text.tools.derive import CALL_IDS, FIRST_NAME, PAIR, SCHEMAS
from jaxinfer.text.tools.syntax import ToolCall

ANSWER, THOUGHT = "ProbeAnswer", "ProbeThought"
_QUESTION, _FOLLOW_UP = "ProbeQuestion", "ProbeFollowUp"
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
_TOOL_VARIABLES: tuple[dict[str, Any], ...] = (
    {"tools": _TOOLS},
    {"tools": None},
    {"tools": [], "functions": "[]", "datetime": ""},
)


@dataclass(frozen=True)
class Probe:
    """Each method gives what follows the user's message, or "" if the template refuses the conversation."""

    template: str
    variables: Mapping[str, Any] = field(default_factory=dict)
    arguments_as_text: bool = False
    content_beside_calls: str | None = ""

    @classmethod
    def for_template(cls, template: str, special_tokens: Mapping[str, str]) -> "Probe":
        """One that sends tools and calls in a shape that the template takes, if there is any."""
        probes = [cls(template, {**special_tokens, **tools}) for tools in _TOOL_VARIABLES]
        usable = next((probe for probe in probes if probe.prompt()), probes[1])
        for as_text in (False, True):
            shapes = (replace(usable, arguments_as_text=as_text, content_beside_calls=each) for each in ("", None))
            # Some templates write an empty message for "", and others the word None.
            if shown := {len(text): probe for probe in shapes if _shows_a_call(text := probe.calls(PAIR[:1]))}:
                return shown[min(shown)]
        return usable

    def prompt(self) -> str:
        return self._render([], add_generation_prompt=True) or ""

    def answer(self, *, followed: bool = False) -> str:
        later = [{"role": "user", "content": _FOLLOW_UP}] if followed else []
        return self._render([{"role": "assistant", "content": ANSWER}, *later]).partition(_FOLLOW_UP)[0]

    def thought(self) -> str:
        """Some templates keep reasoning only while thinking is on."""
        reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
        return self._render(
            [{"role": "assistant", "content": ANSWER, **reasoning}], enable_thinking=True, thinking=True
        )

    def calls(self, calls: Sequence[ToolCall], *, followed: bool = False) -> str:
        """Only the first call is there if the template refuses several."""
        written = [
            {
                "id": call_id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": call.arguments_json if self.arguments_as_text else call.arguments,
                },
            }
            for call, call_id in zip(calls, CALL_IDS, strict=False)
        ]
        message = {"role": "assistant", "content": self.content_beside_calls, "tool_calls": written}
        result = {"role": "tool", "name": FIRST_NAME, "tool_call_id": CALL_IDS[0], "content": _FOLLOW_UP}
        text = self._render([message, result] if followed else [message]).partition(_FOLLOW_UP)[0]
        return text if text or len(calls) == 1 else self.calls(calls[:1], followed=followed)

    def _render(self, replies: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        messages = [{"role": "user", "content": _QUESTION}, *replies]
        try:
            text = run_template(
                self.template, {**self.variables, "messages": messages, "add_generation_prompt": False, **variables}
            )
        except TemplateRefusalError:
            return ""
        return text.rpartition(_QUESTION)[2]


def _shows_a_call(text: str) -> bool:
    """A template that prints the arguments as Python does expects them as text."""
    (key,) = PAIR[0].arguments
    return FIRST_NAME in text and key in text and f"'{key}':" not in text
