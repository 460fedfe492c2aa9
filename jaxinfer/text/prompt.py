"""The one way in: turns a text, token ids or a conversation into a prepared prompt, for HTTP, the CLI and Python."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxinfer.errors import EmptyPromptError, PromptTooLongError, RequestError
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.turn import Turn

CHAT_KEYWORDS: dict[str, tuple[Any, str]] = {
    "tools": (list | tuple, "a list"),
    "chat_template_kwargs": (Mapping, "an object"),
    "add_generation_prompt": (bool, "true or false"),
    "continue_final_message": (bool, "true or false"),
}


@dataclass(frozen=True)
class PreparedPrompt:
    text: str | None
    token_ids: list[int]
    turn: Turn | None = None
    """For a conversation, what constrains and parses its reply."""


Messages = Sequence[Mapping[str, Any]]
Prompt = str | Mapping[str, Any] | Sequence[int] | Conversation | PreparedPrompt


def conversation_of(messages: Messages, **keywords: Any) -> Conversation:
    """The keywords are those of `LLM.chat`, and None stands for a default."""
    for name, value in keywords.items():
        if name not in CHAT_KEYWORDS:
            raise RequestError(f"A chat takes {', '.join(CHAT_KEYWORDS)}; not {name}.")
        kind, noun = CHAT_KEYWORDS[name]
        if value is not None and not isinstance(value, kind):
            raise RequestError(f"{name} must be {noun}.")
    given = {name: value for name, value in keywords.items() if value is not None}
    return Conversation(messages=messages, template_kwargs=given.pop("chat_template_kwargs", {}), **given)


@dataclass(frozen=True)
class PromptReader:
    """It needs no loaded model. Its methods block, and are safe to use from several threads."""

    tokenizer: Callable[[], Tokenizer]
    """It is called only for text, since token ids work without a tokenizer."""
    max_model_len: int | None = None
    """None refuses no length. The CLI reads its prompts first, since they size the context."""
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None

    def prepare(
        self, prompt: Prompt, *, needs_room: bool = True, add_special_tokens: bool | None = None
    ) -> PreparedPrompt:
        """A prompt that can run. With `needs_room`, it must leave a token of the context for output."""
        if isinstance(prompt, str | Conversation):
            prompt = self.encode(prompt, add_special_tokens=add_special_tokens)
        elif isinstance(prompt, Mapping):
            text, token_ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
            if token_ids is None and isinstance(text, str):
                prompt = self.encode(text, add_special_tokens=add_special_tokens)
            else:
                prompt = PreparedPrompt(text, _as_token_ids(token_ids))
        elif not isinstance(prompt, PreparedPrompt):
            prompt = PreparedPrompt(None, _as_token_ids(prompt))
        if not prompt.token_ids:
            raise EmptyPromptError("The prompt is empty. Give at least one token.")
        if self.max_model_len is not None and len(prompt.token_ids) + needs_room > self.max_model_len:
            raise PromptTooLongError(len(prompt.token_ids), self.max_model_len)
        return prompt

    def render(self, conversation: Conversation) -> Turn:
        return Turn(
            self.tokenizer(),
            conversation,
            tool_call_parser=self.tool_call_parser,
            reasoning_parser=self.reasoning_parser,
        )

    def encode(self, prompt: str | Conversation | Turn, *, add_special_tokens: bool | None = None) -> PreparedPrompt:
        """The result need not fit the context, but a text that is far over it is refused without being tokenized."""
        if isinstance(prompt, Conversation):
            prompt = self.render(prompt)
        text, turn = (prompt, None) if isinstance(prompt, str) else (prompt.prompt, prompt)
        tokenizer = self.tokenizer()
        if self.max_model_len is not None and (estimate := tokenizer.estimate_if_far_over(text, self.max_model_len)):
            raise PromptTooLongError(estimate, self.max_model_len, is_estimate=True)
        if add_special_tokens is None:
            # A template writes the BOS, if the model wants one.
            add_special_tokens = turn is None
        return PreparedPrompt(text, tokenizer.encode(text, add_special_tokens=add_special_tokens), turn)


def _as_token_ids(listed: Any) -> list[int]:
    try:
        if not isinstance(listed, bytes):
            return list(map(operator.index, listed))
    except TypeError:
        pass
    raise RequestError('A prompt must be a string, a list of token ids or {"prompt_token_ids": [...]}.')
