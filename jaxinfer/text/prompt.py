"""The one way in: turns a text, token ids or a conversation into a prepared prompt, for HTTP, the CLI and Python."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from jaxinfer.errors import EmptyPromptError, PromptTooLongError, RequestError
from jaxinfer.images.tiles import Tile
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.messages import UnreadPartError
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.turn import Turn

if TYPE_CHECKING:
    from jaxinfer.images.decoding import SentImage
    from jaxinfer.text.image_prompts import ImageReader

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
    tiles: tuple[Tile, ...] = ()
    """Of its images, in order."""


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
    images: "ImageReader | None" = None
    why_no_images: str | None = None
    """Why a vision tower was left out."""

    def prepare(
        self, prompt: Prompt, *, needs_room: bool = True, add_special_tokens: bool | None = None
    ) -> PreparedPrompt:
        """A prompt that can run. With `needs_room`, it must leave a token of the context for output."""
        if isinstance(prompt, str | Conversation):
            prompt = self.encode(prompt, add_special_tokens=add_special_tokens)
        elif isinstance(prompt, Mapping):
            text, token_ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
            if (given := prompt.get("multi_modal_data")) is not None and given != {}:
                prompt = self._encode_with_data(text if token_ids is None else None, given, add_special_tokens)
            elif token_ids is None and isinstance(text, str):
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
        try:
            return Turn(
                self.tokenizer(),
                self.images.attach(conversation) if self.images else conversation,
                tool_call_parser=self.tool_call_parser,
                reasoning_parser=self.reasoning_parser,
            )
        except UnreadPartError as error:
            raise UnreadPartError(error.where, error.kind, self._why_unread) from None

    def encode(self, prompt: str | Conversation | Turn, *, add_special_tokens: bool | None = None) -> PreparedPrompt:
        """The result need not fit the context, but a text that is far over it is refused without being tokenized."""
        if isinstance(prompt, Conversation):
            prompt = self.render(prompt)
        if isinstance(prompt, str):
            return self._encode(prompt, (), add_special_tokens is not False)
        # A template writes the BOS, if the model wants one.
        return replace(self._encode(prompt.prompt, prompt.images, bool(add_special_tokens)), turn=prompt)

    @property
    def _why_unread(self) -> str:
        if self.images:
            return "this model reads only text and images."
        left_out = f" Its vision tower is left out: {self.why_no_images}" if self.why_no_images else ""
        return f"this model reads only text.{left_out}"

    def _encode_with_data(self, text: Any, given: Any, add_special_tokens: bool | None) -> PreparedPrompt:
        if self.images is None:
            raise RequestError(f"The prompt has multi_modal_data, but {self._why_unread}")
        if not isinstance(text, str):
            raise RequestError('multi_modal_data goes with a text under "prompt", and not with token ids.')
        return self._encode(*self.images.attach_to_text(text, given), add_special_tokens is not False)

    def _encode(self, text: str, images: "Sequence[SentImage]", add_special_tokens: bool) -> PreparedPrompt:
        tokenizer = self.tokenizer()
        if self.max_model_len is not None and (estimate := tokenizer.estimate_if_far_over(text, self.max_model_len)):
            raise PromptTooLongError(estimate, self.max_model_len, is_estimate=True)
        if not (images and self.images):
            return PreparedPrompt(text, tokenizer.encode(text, add_special_tokens=add_special_tokens))
        text, token_ids, tiles = self.images.encode(tokenizer, text, images, add_special_tokens, self.max_model_len)
        return PreparedPrompt(text, token_ids, tiles=tiles)


def _as_token_ids(listed: Any) -> list[int]:
    try:
        if not isinstance(listed, bytes):
            return list(map(operator.index, listed))
    except TypeError:
        pass
    raise RequestError('A prompt must be a string, a list of token ids or {"prompt_token_ids": [...]}.')
