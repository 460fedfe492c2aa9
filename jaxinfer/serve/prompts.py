"""Renders and tokenizes a request's prompts, each step within memory that it has first taken from the pool."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from jaxinfer.errors import PromptTooLongError
from jaxinfer.serve import costs
from jaxinfer.serve.memory import Hold, TooLargeError
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.messages import with_result_as_text
from jaxinfer.text.prompt import PreparedPrompt, Prompt, PromptReader
from jaxinfer.text.turn import Turn

_SLICE_CHARS = 2048
# Cutting a text into slices adds tokens, so only one that is clearly over is refused by their count.
_FAR_OVER_RATIO = 1.1
_FAR_OVER_TOKENS = 1024


@dataclass(frozen=True)
class MeteredPrompts:
    """As `PromptReader`. Its methods block."""

    reader: PromptReader
    hold: Hold
    uncounted_bytes: int
    """A text that could need more than this to tokenize is first counted in slices, which gives a closer bound."""

    def prepare(self, prompt: Prompt, *, needs_room: bool, add_special_tokens: bool) -> PreparedPrompt:
        if isinstance(prompt, str | Conversation):
            return self.reader.prepare(
                self.encode(prompt, add_special_tokens=add_special_tokens), needs_room=needs_room
            )
        return self._kept(self.reader.prepare(prompt, needs_room=needs_room))

    def render(self, conversation: Conversation) -> Turn:
        messages = [with_result_as_text(each, f"messages[{index}]") for index, each in enumerate(conversation.messages)]
        conversation = replace(conversation, messages=messages)
        needed_bytes = costs.rendering_bytes(conversation.messages, conversation.tools, conversation.template_kwargs)
        try:
            with self.hold.briefly(needed_bytes, "its conversation"):
                return self.reader.render(conversation)
        except TooLargeError:
            # If it is also too long, that is the error which tells an agent to shorten its history.
            self._count(list(_texts(conversation.messages)))
            raise

    def encode(self, prompt: str | Conversation | Turn, *, add_special_tokens: bool | None = None) -> PreparedPrompt:
        if isinstance(prompt, Conversation):
            prompt = self.render(prompt)
        text = prompt if isinstance(prompt, str) else prompt.prompt
        text_bytes = sum(map(_utf8_bytes, _slices([text])))
        needed_bytes = costs.tokenizing_bytes(text_bytes, tokens=text_bytes)
        if needed_bytes > self.uncounted_bytes:
            needed_bytes = costs.tokenizing_bytes(text_bytes, self._count([text]))
        with self.hold.briefly(needed_bytes, "its text"):
            prepared = self.reader.encode(prompt, add_special_tokens=add_special_tokens)
        return self._kept(prepared)

    def _kept(self, prompt: PreparedPrompt) -> PreparedPrompt:
        self.hold.take(costs.prompt_bytes(prompt), "its tokens")
        return prompt

    def _count(self, texts: list[str]) -> int:
        """About how many tokens there are. It raises as soon as they are far more than the context."""
        tokenizer, context = self.reader.tokenizer(), self.reader.max_model_len
        tokens = chars = 0
        for piece in _slices(texts):
            size = _utf8_bytes(piece)
            with self.hold.briefly(costs.tokenizing_bytes(size, tokens=size), "its text"):
                tokens += len(tokenizer.encode(piece, add_special_tokens=False))
            chars += len(piece)
            if context is not None and tokens > _FAR_OVER_RATIO * context + _FAR_OVER_TOKENS:
                raise PromptTooLongError(tokens * sum(map(len, texts)) // chars, context, is_estimate=True)
        return tokens


def _slices(texts: Iterable[str]) -> Iterator[str]:
    return (text[start : start + _SLICE_CHARS] for text in texts for start in range(0, len(text), _SLICE_CHARS))


def _utf8_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


def _texts(value: object) -> Iterator[str]:
    """The contents of messages, which have not been checked yet."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts(value.get("content") or value.get("text"))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
