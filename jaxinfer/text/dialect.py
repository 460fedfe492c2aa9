"""Learns from a chat template how its model writes a turn: its reasoning, its answer, its calls and its end."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile

from jaxinfer.errors import RequestError
from jaxinfer.text.chat_template import choose_template, reads_tools
from jaxinfer.text.probe import ANSWER, THOUGHT, Probe
from jaxinfer.text.reasoning import ReasoningSyntax, reasoning_mentioned_in
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tools import derive
from jaxinfer.text.tools.pattern import atoms, common_start, first_marker, has_marker, is_marker
from jaxinfer.text.tools.syntax import ToolCall, ToolSyntax
from jaxinfer.text.tools.table import HERMES, NAMED, NAMES, syntax_mentioned_in, tool_syntax_named

_MAX_MARKUP_CHARS = 4096
_ADVICE = f"--tool-call-parser takes {', '.join(NAMES)}."
_UNKNOWN = f"The chat template's way of writing tool calls is not known, so they may come back as text. {_ADVICE}"
_LOSSY = (
    "Tool calls with quotes, line breaks or nested values do not read back from the chat template as they were "
    "written, so such arguments may be changed or come back as text."
)
_DISAGREES = (
    "--tool-call-parser {} does not read the calls that the chat template writes, so they may come back as text. "
    "Without that option, the syntax is learned from the template."
)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    tools: ToolSyntax
    reasoning: ReasoningSyntax
    after_reasoning: str = ""
    """What stands between the end of the reasoning and either an answer or a call."""
    answer_start: str = ""
    answer_end: str = ""
    turn_ends: tuple[str, ...] = ()
    """Texts that begin with the token at which the model's turn is over."""
    warning: str | None = None
    """Why tool calls may be misread."""

    def stop_token_ids(self, added_tokens: Mapping[str, int]) -> frozenset[int]:
        tokens = (
            next((end[:length] for length in range(len(end), 2, -1) if end[:length] in added_tokens), "")
            for end in self.turn_ends
        )
        markup = self.tools.markup + self.reasoning.closer  # a turn goes on after these
        return frozenset(
            added_tokens[token] for token in tokens if token and not token[0].isalnum() and token not in markup
        )


def learn_dialect(tokenizer: Tokenizer, template: str, tool_call_parser: str | None = None) -> Dialect:
    """The first call for a template renders about ten short conversations."""
    return _learn(template, tuple(tokenizer.special_tokens.items()), tool_call_parser)


def tool_call_warning(tokenizer: Tokenizer, tool_call_parser: str | None = None) -> str | None:
    """What a server should say at start-up. Requests then find the dialect already learned."""
    template = choose_template(tokenizer.chat_templates, with_tools=True)
    return learn_dialect(tokenizer, template, tool_call_parser).warning if template else None


@lru_cache(maxsize=16)
def _learn(template: str, special_tokens: tuple[tuple[str, str], ...], tool_call_parser: str | None) -> Dialect:
    named = tool_syntax_named(tool_call_parser) if tool_call_parser else None
    mentioned, reasoning = syntax_mentioned_in(template), reasoning_mentioned_in(template)
    guess = Dialect(
        tools=named or mentioned or HERMES,
        reasoning=reasoning,
        warning=None if named or mentioned or not reads_tools(template) else _UNKNOWN,
    )
    try:
        return _Learner(Probe.for_template(template, dict(special_tokens)), guess).learn(tool_call_parser)
    except RequestError:  # The template ran out of time or memory, as a request that uses it will be told.
        return guess


class _Learner:
    def __init__(self, probe: Probe, guess: Dialect) -> None:
        self._probe = probe
        self._dialect = guess
        self._prompt = probe.prompt()
        self._before_answer, self._has_answer, self._after_answer = probe.answer().partition(ANSWER)
        self._header = common_start(self._prompt, self._before_answer)
        """From the user's text to the model's, without what is particular to an answer."""

    def learn(self, tool_call_parser: str | None) -> Dialect:
        if not self._has_answer or len(self._before_answer + self._after_answer) > _MAX_MARKUP_CHARS:
            return self._dialect
        self._learn_reasoning()
        pair = self._probe.calls(derive.PAIR)
        self._learn_ends(pair)
        if derive.FIRST_NAME in pair:
            self._learn_calls(self._models_part(pair), tool_call_parser)
        return self._dialect

    def _update(self, **fields: object) -> None:
        self._dialect = replace(self._dialect, **fields)  # type: ignore[arg-type]

    def _learn_reasoning(self) -> None:
        before, has_thought, after = self._probe.thought().partition(THOUGHT)
        between, has_answer, _ = after.partition(ANSWER)
        closer = first_marker(between) if has_thought and has_answer and len(between) < _MAX_MARKUP_CHARS else ""
        if closer:
            start = common_start(self._header, before)
            # The opener is in the header if every reply has it, and only in the prompt if history leaves it out.
            markers = [atom for atom in atoms(before) if is_marker(atom)]
            opener = before.removeprefix(start).strip() or self._prompt.removeprefix(start).partition(closer)[0].strip()
            known = self._dialect.reasoning if self._dialect.reasoning.closer == closer else None
            if known or opener or markers:
                self._update(reasoning=known or ReasoningSyntax(opener or markers[-1], closer))
        if not self._without_reasoning(self._prompt.removeprefix(self._header)):
            self._update(answer_start=self._without_reasoning(self._before_answer.removeprefix(self._header)).lstrip())
        if closer:
            bridge = between.partition(closer)[2].strip().removesuffix(self._dialect.answer_start.strip())
            self._update(after_reasoning=bridge.strip())

    def _without_reasoning(self, text: str) -> str:
        opener, closer = self._dialect.reasoning
        text = text.rpartition(closer)[2].lstrip().removeprefix(opener)
        return text if text.strip() else ""

    def _learn_ends(self, pair: str) -> None:
        after = self._after_answer.lstrip()
        first, after_calls = first_marker(after), pair.rpartition(derive.FIRST_NAME)[2]
        is_wrapped = has_marker(self._dialect.answer_start) and (
            first not in after_calls or first == self._dialect.reasoning.closer
        )
        if is_wrapped and first_marker(rest := after.removeprefix(first)):
            self._update(answer_end=first)
            after = rest.lstrip()
        if not after:  # A turn ends where the next begins, which a tool's result may do in a way of its own.
            unanswered = self._probe.calls(derive.PAIR[:1])
            answered = self._probe.calls(derive.PAIR[:1], followed=True)
            result = answered.removeprefix(unanswered) if unanswered and answered.startswith(unanswered) else ""
            next_turn = self._probe.answer(followed=True).partition(ANSWER)[2]
            ends = [next_turn, result if is_marker(first_marker(result)) else ""]
        else:
            last = "".join(atoms(pair[-_MAX_MARKUP_CHARS:])[-1:])
            has_own_end = first_marker(after) not in after_calls
            is_end = has_own_end and is_marker(last) and not last.startswith("</") and pair.count(last) == 1
            ends = [after, last if is_end else ""]
        self._update(turn_ends=tuple(end.lstrip()[:64] for end in ends if end.strip()))

    def _models_part(self, text: str) -> str:
        """Of a rendering with calls."""
        header = self._before_answer.removesuffix(self._dialect.answer_start)
        before, name, after = text.removeprefix(common_start(header, text)).partition(derive.FIRST_NAME)
        last_name = after.rfind(derive.SECOND_NAME)
        # Command R's calls are followed by the start of the next turn, with no end of their own.
        markers = [
            each for end in self._dialect.turn_ends for each in (first_marker(end), *takewhile(is_marker, atoms(end)))
        ]
        ends = (after.find(marker, max(last_name, 0)) for marker in markers)
        after = after[: min((end for end in ends if end >= 0), default=None)]
        return (self._without_reasoning(before) + name + after).strip()[:_MAX_MARKUP_CHARS]

    def _learn_calls(self, pair: str, tool_call_parser: str | None) -> None:
        def written(*calls: ToolCall) -> str:
            return self._models_part(self._probe.calls(calls))

        plain, hard = written(*derive.PLAIN_CHECK), written(*derive.HARD_CHECK)

        def is_reader(syntax: ToolSyntax) -> bool:
            return derive.reads_back(syntax, plain, derive.PLAIN_CHECK)

        if tool_call_parser and not is_reader(self._dialect.tools):
            self._update(warning=_DISAGREES.format(tool_call_parser))
            return
        # The guess goes first, since a few syntaxes read each other's plain calls.
        syntax = next(filter(is_reader, [self._dialect.tools, *NAMED.values()]), None)
        form = derive.derive_form(pair, plain, written(derive.UNSORTED))
        if form and is_reader(derived := ToolSyntax((form,))):
            syntax = _spelled_as(derived, syntax) if syntax else derived
        if syntax is None:
            self._update(warning=_UNKNOWN)
        else:
            self._update(tools=syntax, warning=None if derive.reads_back(syntax, hard, derive.HARD_CHECK) else _LOSSY)


def _spelled_as(derived: ToolSyntax, known: ToolSyntax) -> ToolSyntax:
    """The template's spelling is the one to write. A syntax that has a name may know of others, which are kept."""
    others = [form for form in known.forms if len(known.forms) > 1 and form not in derived.forms]
    return replace(known, forms=(*derived.forms, *others))
