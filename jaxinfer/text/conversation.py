"""What a chat request asks for, in the same terms for every protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jaxinfer.text.grammar import GrammarKind

if TYPE_CHECKING:
    from jaxinfer.images.decoding import SentImage


@dataclass(frozen=True)
class ToolChoice:
    allowed: bool = True
    required: bool = False
    names: Sequence[str] | None = None
    """The tools that a call may use; None for all. The prompt lists the others too, so that it stays cached."""
    parallel: bool = True

    @classmethod
    def among(cls, names: Sequence[str], *, required: bool, parallel: bool) -> "ToolChoice":
        return cls(allowed=bool(names), required=required, names=list(dict.fromkeys(names)) or None, parallel=parallel)


@dataclass(frozen=True)
class Constraint:
    kind: GrammarKind
    spec: Any
    or_tool_calls: bool = False
    """It binds an answer, and the model may still call tools instead."""


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Any] = ()
    """In OpenAI's shape, which is the one that templates read."""
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    constraint: Constraint | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    images: Sequence["SentImage"] = ()
    """Those that have been taken out of the messages, by the number in their marker."""
