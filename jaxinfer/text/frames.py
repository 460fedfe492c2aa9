"""Tokenizes a text to embed, or a pair to score, within the model's special tokens or template, and within a limit."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple, Protocol

from jaxinfer.errors import RequestError
from jaxinfer.text.tokenizer import Tokenizer

# The prompt that Qwen3-Reranker was trained with. Its first files hold only a chat model's template.
_QWEN3_TASK = "Given a web search query, retrieve relevant passages that answer the query"
QWEN3_RERANK_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {_QWEN3_TASK}\n<Query>: {{query}}\n<Document>: {{document}}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_ROLES = ("query", "document")
_FIRST_CHARS_PER_TOKEN = 8
# Cutting a text changes only its last few tokens.
_UNSURE_TOKENS = 128
_GROUP_CHARS = 16 << 10


class Meter(Protocol):
    """A server's account of a request's memory. Any method may refuse."""

    def tokenizing(self, text_bytes: int) -> AbstractContextManager[object]: ...

    def keep(self, tokens: int) -> None: ...

    def copy(self, chars: int) -> None: ...


class Tokens(NamedTuple):
    ids: list[int]
    is_whole: bool = True
    """Of a text far over the limit, only a start that is over it too is tokenized."""


class Framed(NamedTuple):
    token_ids: list[int]
    types: list[int]


@dataclass(frozen=True)
class Frame:
    """What stands before, between and after the texts."""

    around: Sequence[Framed]
    text_types: Sequence[int]
    spelled: Sequence[str] = ()
    """The same as text, if a template wrote it. A token may then span a text's edge, so the whole is tokenized."""

    @property
    def length(self) -> int:
        return sum(len(piece.token_ids) for piece in self.around)

    def spell(self, texts: Sequence[str]) -> str:
        return "".join(chain.from_iterable(zip(self.spelled, (*texts, ""), strict=True)))

    def fill(self, texts: Sequence[list[int]], limit: int) -> Framed:
        """Drops the end of the longer text first, as transformers does."""
        if (room := limit - self.length) < len(texts):
            raise RequestError(f"{limit} tokens leave no room for text: the model adds {self.length} of its own.")
        kept = [room]
        if len(texts) == 2:
            shorter = min(*map(len, texts), room // 2)
            kept = [room - shorter, shorter] if len(texts[0]) > len(texts[1]) else [shorter, room - shorter]
        token_ids, types = map(list, self.around[0])
        for ids, count, kind, after in zip(texts, kept, self.text_types, self.around[1:], strict=True):
            token_ids += ids[:count] + after.token_ids
            types += [kind] * min(count, len(ids)) + after.types
        return Framed(token_ids, types)


def special_token_frame(tokenizer: Tokenizer, count: int) -> Frame:
    """The one that the tokenizer puts around one text or two."""
    probe = tokenizer.backend.encode("a", "a" if count == 2 else None)
    bare = len(tokenizer.backend.encode("a", add_special_tokens=False))
    around, text_types, seen = [Framed([], [])], [], 0
    for token_id, kind, is_added in zip(probe.ids, probe.type_ids, probe.special_tokens_mask, strict=True):
        if is_added:
            around[-1].token_ids.append(token_id)
            around[-1].types.append(kind)
        elif (seen := seen + 1) % bare == 0:
            around.append(Framed([], []))
            text_types.append(kind)
    if len(text_types) != count:
        raise RequestError("The tokenizer does not keep a text whole among its special tokens. Give --tokenizer.")
    return Frame(around, text_types)


def template_frame(tokenizer: Tokenizer, instruction: str | None, fallback: str | None) -> Frame | None:
    """For a pair. A GGUF has a template named `rerank`, and a chat template may know the two roles."""
    markers = [f"\0{role}\0" for role in _ROLES]
    chat_template = tokenizer.chat_templates.get("default", "")
    if all(f'"{role}"' in chat_template or f"'{role}'" in chat_template for role in _ROLES):
        messages = [{"role": "system", "content": instruction}] if instruction else []
        messages += [{"role": role, "content": marker} for role, marker in zip(_ROLES, markers, strict=True)]
        text = tokenizer.apply_chat_template(messages)
    elif template := tokenizer.chat_templates.get("rerank", fallback):
        text = template.replace("{query}", markers[0]).replace("{document}", markers[1])
        text = text.replace(_QWEN3_TASK, instruction or _QWEN3_TASK)
    else:
        return None
    before, has_query, rest = text.partition(markers[0])
    between, has_document, after = rest.partition(markers[1])
    if not (has_query and has_document) or any(marker in before + between + after for marker in markers):
        raise RequestError("The model's template must write the query once, and then the document once.")
    if instruction and instruction.strip() not in text:
        raise RequestError("The model's template has no place for an instruction. Leave it out.")
    pieces = [tokenizer.encode(piece, add_special_tokens=False) for piece in (before, between, after)]
    return Frame([Framed(ids, [0] * len(ids)) for ids in pieces], (0, 0), (before, between, after))


def tokenize(tokenizer: Tokenizer, texts: Sequence[str], limit: int, meter: Meter | None = None) -> list[Tokens]:
    """With no special tokens."""
    results: dict[str, Tokens] = {}
    most_tokens = limit + _UNSURE_TOKENS
    chars = _FIRST_CHARS_PER_TOKEN * most_tokens
    while unread := [text for text in dict.fromkeys(texts) if text not in results]:
        for group in _groups(unread, chars):
            starts = [text[:chars] for text in group]
            try:
                size = sum(len(start.encode()) for start in starts)
            except UnicodeEncodeError as error:
                raise RequestError(f"A text has half of a surrogate pair at character {error.start}.") from None
            with meter.tokenizing(size) if meter else nullcontext():
                encodings = tokenizer.backend.encode_batch_fast(starts, add_special_tokens=False)
                for text, encoding in zip(group, encodings, strict=True):
                    if (is_over := len(encoding) > most_tokens) or len(text) <= chars:
                        results[text] = Tokens(encoding.ids[:most_tokens], is_whole=not is_over)
            if meter:
                meter.keep(sum(len(results[text].ids) for text in group if text in results))
        chars *= 2
    return [results[text] for text in texts]


def _groups(texts: Sequence[str], most_chars: int) -> Iterator[list[str]]:
    total = 0

    def number(text: str) -> int:
        nonlocal total
        total += min(len(text), most_chars)
        return total // _GROUP_CHARS

    return (list(group) for _, group in groupby(texts, number))
