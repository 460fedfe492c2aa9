"""Structured output: compiles a schema, regex, choice or grammar with llguidance, and says which tokens may follow."""

import copy
import json
import re
import threading
import time
import weakref
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from jaxinfer.errors import RequestError
from jaxinfer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import llguidance

GrammarKind = Literal["json", "regex", "choice", "grammar"]
T = TypeVar("T")

MAX_GRAMMAR_CHARS = 256 << 10
MAX_SECONDS_PER_TOKEN = 0.1
"""Of processor time, averaged over about ten tokens. An ambiguous grammar costs more with every token."""

_SLOW_SECONDS_PER_TOKEN = 0.002
_LATEST_TOKEN_WEIGHT = 0.1
# An optional property takes four. llguidance holds the GIL while it fills a row, for a time that is quadratic in this.
_MAX_ITEMS_IN_ROW = 5000
_FIRST_LEXER_STATES, _MOST_LEXER_STATES = 1 << 10, 1 << 18
_BYTES_PER_STATE, _BYTES_PER_SOURCE_CHARACTER = 1024, 80
_TOO_OPEN = (
    "too many things may come next. In a schema, keep an object's optional properties under 1,200, by making some "
    "required or nesting them. In a grammar, match longer pieces of text with each terminal, and leave one way to "
    "parse them."
)

# With free whitespace a model can pad its JSON until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise required text must be spelled as the tokenizer would spell it, which fails where that is with a token that
# llguidance counts as special (`<think>`), or where the tokenizer normalizes it.
_ANY_SPELLING = '%llguidance {"no_forcing": true}\n'
_PLACE_IN_SOURCE = re.compile(r"^(?:at )?\d+\(\d+\): |\n +\d+ \| .*", re.DOTALL)


@dataclass
class _Costs:
    """What all copies of a grammar share."""

    new_matcher: Callable[[int], "llguidance.LLMatcher"]
    """It takes the most states that the lexer may have."""
    source_characters: int
    seconds_per_token: float = 0.0
    grown_bytes: int = 0


class _Lexer:
    """Stands for a lexer that a matcher and its copies share, and counts it while any of them lives."""

    def __init__(self, costs: _Costs, states: int) -> None:
        self.states = states
        if states > _FIRST_LEXER_STATES:
            size = states * _BYTES_PER_STATE + costs.source_characters * _BYTES_PER_SOURCE_CHARACTER
            costs.grown_bytes += size
            weakref.finalize(self, lambda: setattr(costs, "grown_bytes", costs.grown_bytes - size))


class Grammar:
    """One sequence's place in a grammar. Copies share a lexer, and its lock.

    A lexer gains states as it meets text, by the megabyte under `maxLength`, and llguidance does not tell its size.
    So it has a limit, at which it is made again with twice the room.
    """

    def __init__(self, costs: _Costs, mask_words: int) -> None:
        self._costs, self._mask_words = costs, mask_words
        self._lexer = _Lexer(costs, _FIRST_LEXER_STATES)
        self._matcher = costs.new_matcher(self._lexer.states)
        self._token_ids = array("i")
        self._mask: np.ndarray | None = None

    @property
    def is_slow(self) -> bool:
        return self._costs.seconds_per_token > _SLOW_SECONDS_PER_TOKEN

    @property
    def grown_bytes(self) -> int:
        """What it and its copies may take, beyond the first lexer's 1 MiB."""
        return self._costs.grown_bytes

    @property
    def is_finished(self) -> bool:
        """Nothing but a stop token can follow."""
        return self._matcher.is_stopped()

    def copy(self) -> "Grammar":
        other = copy.copy(self)
        other._matcher, other._token_ids = self._matcher.deep_copy(), self._token_ids[:]
        return other

    def allowed(self) -> np.ndarray:
        """int32 words with a bit per model row. Stop tokens are allowed only where the text may end."""
        if self._mask is None:
            self._costs.seconds_per_token *= 1 - _LATEST_TOKEN_WEIGHT
            mask = self._do(lambda matcher: matcher.compute_bitmask())
            self._mask = np.frombuffer(mask, np.int32)[: self._mask_words]
        return self._mask

    def advance(self, token_id: int) -> None:
        self._do(lambda matcher: matcher.consume_token(token_id))
        self._token_ids.append(token_id)
        self._mask = None

    def count_accepted(self, token_ids: Sequence[int]) -> int:
        """How many of these could follow, in order. Nothing is consumed."""
        return self._do(lambda matcher: matcher.validate_tokens(list(token_ids)))

    def _do(self, work: Callable[["llguidance.LLMatcher"], T]) -> T:
        while True:
            started = time.thread_time()
            result = work(self._matcher)
            self._costs.seconds_per_token += _LATEST_TOKEN_WEIGHT * (time.thread_time() - started)
            if self._costs.seconds_per_token > MAX_SECONDS_PER_TOKEN:
                raise RequestError(f"The output's grammar takes over {MAX_SECONDS_PER_TOKEN} s a token: {_TOO_OPEN}")
            if not self._matcher.is_error():
                return result
            error = self._matcher.get_error()
            if "too many states" not in error or self._lexer.states >= _MOST_LEXER_STATES:
                raise RequestError(f"The output's grammar cannot be followed: {_explain(error)}")
            self._grow()

    def _grow(self) -> None:
        self._lexer = _Lexer(self._costs, 2 * self._lexer.states)
        self._matcher = self._costs.new_matcher(self._lexer.states)
        for token_id in self._token_ids:  # One call for all of them would hold the GIL throughout.
            self._matcher.consume_token(token_id)


class GrammarCompiler:
    """Costs nothing until it is first used. `compile` can take a second, and lets other threads run meanwhile."""

    def __init__(self, tokenizer: Tokenizer, vocab_rows: int, eos_token_ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_rows = vocab_rows
        self._eos_token_ids = sorted(eos_token_ids)
        self._lock = threading.Lock()
        self._vocabulary: llguidance.LLTokenizer | None = None

    def compile(self, kind: GrammarKind, spec: Any) -> Grammar:
        """`spec` is a JSON schema (or its text), a regex, a list of strings, or a Lark or GBNF grammar."""
        import llguidance

        source = llguidance.LLMatcher.grammar_from_lark(_ANY_SPELLING + to_lark(kind, spec))

        def new_matcher(states: int) -> llguidance.LLMatcher:
            limits = llguidance.LLParserLimits(
                max_items_in_row=_MAX_ITEMS_IN_ROW, max_lexer_states=states, verbose_errors=False
            )
            return llguidance.LLMatcher(self.prepare(), source, log_level=0, limits=limits)

        grammar = Grammar(_Costs(new_matcher, len(source)), mask_words=-(-self._vocab_rows // 32))
        grammar.allowed()  # a grammar that cannot even start is refused now, not in mid-stream
        return grammar

    def prepare(self) -> "llguidance.LLTokenizer":
        """Indexes the vocabulary, once. That holds the GIL, so a server calls it before it takes requests."""
        import llguidance

        with self._lock:
            if self._vocabulary is None:
                try:
                    self._vocabulary = llguidance.LLTokenizer(
                        self._tokenizer.backend.to_str(),
                        n_vocab=max(self._vocab_rows, self._tokenizer.vocab_size),
                        eos_token=self._eos_token_ids or None,
                    )
                except ValueError as error:
                    raise RequestError(f"Structured output does not work with this tokenizer: {error}") from None
            return self._vocabulary


def to_lark(kind: GrammarKind, spec: Any) -> str:
    """Any kind of constraint as a grammar in llguidance's dialect of Lark."""
    import llguidance
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        text = spec if isinstance(spec, str) else json.dumps(spec, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The {kind} constraint is not plain JSON data or text: {error}.") from None
    if len(text) > MAX_GRAMMAR_CHARS:
        raise RequestError(f"The {kind} constraint has {len(text)} characters; the limit is {MAX_GRAMMAR_CHARS}.")
    if kind == "choice":
        if not isinstance(spec, list | tuple) or not spec or not all(isinstance(choice, str) for choice in spec):
            raise RequestError("choice must be a list of at least one string.")
        return "start: CHOICE\nCHOICE: " + " | ".join(map(quote, spec))
    if kind == "regex":
        return f"start: /{llguidance.regex_to_lark(text, 'd')}/"
    try:
        lark = f"start: {json_rule(json.loads(text))}" if kind == "json" else any_to_lark(text)
        lark.encode()  # An escape may have been half of a surrogate pair.
    except Exception as error:  # the GBNF converter raises nothing narrower
        raise RequestError(f"The {kind} constraint does not parse: {str(error)[:500]}") from None
    return lark


def json_rule(schema: Mapping[str, Any] | bool, *, lenient: bool = False) -> str:
    """A Lark expression for JSON under `schema`. If `lenient`, keywords that cannot be enforced are passed over."""
    schema = {} if schema is True else schema
    if not isinstance(schema, Mapping):
        raise RequestError("A JSON schema must be an object.")
    options = _JSON_STYLE | {"lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)


def quote(text: str) -> str:
    """As a Lark string, which unlike JSON's may not hold DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _explain(error: str) -> str:
    """llguidance quotes our grammar, not what the caller wrote, and advises an option that the caller cannot set."""
    cause = _PLACE_IN_SOURCE.sub("", error)[:500].strip()
    if "too many states" in cause:
        return "it counts too far. Leave out a large maxLength, or a large bound on a repeat."
    if "Current row has" in cause or "Too many items" in cause:
        return _TOO_OPEN
    return "oneOf works only if its cases clearly exclude each other. Use anyOf." if "coerce_one_of" in cause else cause
