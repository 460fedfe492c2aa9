"""One assistant turn in a model's own dialect: the prompt that asks for it, the grammar it obeys, and its parser."""

from collections.abc import Iterable, Iterator

from jaxinfer.errors import RequestError
from jaxinfer.text.chat_template import choose_template
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.dialect import end_of_turn_ids
from jaxinfer.text.grammar import to_lark
from jaxinfer.text.lark import LarkBuilder
from jaxinfer.text.messages import normalize_tools, text_of
from jaxinfer.text.reasoning import Reasoning, ReasoningParser, detect_reasoning_syntax, reasoning_syntax_named
from jaxinfer.text.rendering import render_conversation
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tools import hermes
from jaxinfer.text.tools.parser import ToolCallParser
from jaxinfer.text.tools.syntax import Schemas, ToolCall, ToolCallArguments, ToolCallStart, without_lookaround
from jaxinfer.text.tools.table import detect_tool_syntax, tool_syntax_named

Piece = str | Reasoning | ToolCallStart | ToolCallArguments | ToolCall


def _in_parts(piece: Piece) -> list[Piece]:
    if isinstance(piece, ToolCall):
        return [ToolCallStart(piece.name), ToolCallArguments(piece.arguments_json), piece]
    return [piece]


class ReplyParser:
    """For one choice of one turn."""

    def __init__(self, reasoning: ReasoningParser | None, calls: ToolCallParser) -> None:
        self._reasoning = reasoning
        self._calls = calls
        self.call_count = 0

    def push(self, text: str, *, last: bool, cut: bool = False) -> list[Piece]:
        """`cut` says that the reply ends at a limit, and not because the model ended it."""
        pieces = list(self._find_calls(self._reasoning.push(text) if self._reasoning else [text]))
        if last:
            pieces += self._find_calls(self._reasoning.finish() if self._reasoning else [])
            pieces += self._calls.finish()
        self.call_count += sum(isinstance(piece, ToolCall) for piece in pieces)
        return [part for piece in pieces for part in _in_parts(piece)]

    def _find_calls(self, pieces: Iterable[Reasoning | str]) -> Iterator[Piece]:
        for piece in pieces:
            yield from self._calls.push(piece) if isinstance(piece, str) else [piece]


class Turn:
    """Making one renders the chat template, which blocks."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        conversation: Conversation,
        *,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._choice = conversation.tool_choice
        self._constraint = conversation.constraint
        self._tools = normalize_tools(conversation.tools)
        self._schemas: Schemas = {
            tool["function"]["name"]: tool["function"]["parameters"] for tool in self._tools if self._choice.allowed
        }
        self._check_choice()

        self._template = choose_template(tokenizer.chat_templates, with_tools=bool(self._tools)) or ""
        named = tool_syntax_named(tool_call_parser) if tool_call_parser else None
        self._syntax = named or detect_tool_syntax(self._template) or hermes.SYNTAX
        self.reasoning = (
            reasoning_syntax_named(reasoning_parser) if reasoning_parser else detect_reasoning_syntax(self._template)
        )
        self.prompt = render_conversation(tokenizer, conversation, self._tools, self._template, self._syntax)
        self._prompt_end = self.prompt[-256:].rstrip()
        self.starts_in_reasoning = self._leaves_reasoning_open(conversation)
        self.stop_token_ids = end_of_turn_ids(tokenizer)
        """The tokens with which the template ends the model's turn."""

    @property
    def needs_special_tokens(self) -> bool:
        """Whether a marker that the parser looks for would be lost if special tokens were skipped."""
        markers = [*(self.reasoning or ()), *((self._syntax.opener, self._syntax.closer) if self._schemas else ())]
        added, special = self._tokenizer.added_tokens, self._tokenizer.special_token_ids
        return any(added.get(marker) in special for marker in markers if marker)

    def grammar(self) -> str | None:
        """Lark for the whole reply, or None if the reply is free."""
        lark = LarkBuilder(self._tokenizer.added_tokens)
        if self._choice.required:
            answer = self._calls_rule(lark)
        elif self._constraint:
            answer = lark.nested(to_lark(self._constraint.kind, self._constraint.spec))
            if self._constraint.or_tool_calls and self._schemas:
                answer = lark.rule(f"{answer} | {self._calls_rule(lark)}")
        else:
            return None
        return lark.build(f"{self._reasoning_rule(lark)} {answer}")

    def parser(self) -> ReplyParser:
        reasoning = None
        if self.reasoning:
            reasoning = ReasoningParser(self.reasoning, opened_by_prompt=self.starts_in_reasoning)
        return ReplyParser(reasoning, ToolCallParser(self._syntax, self._schemas, parallel=self._choice.parallel))

    def _check_choice(self) -> None:
        if self._choice.required and not self._schemas:
            raise RequestError("tool_choice asks for a tool call, but the request has no tools.")
        for name in self._choice.names or ():
            if name not in self._schemas:
                raise RequestError(f"tool_choice names {name!r:.80}, which is not among the request's tools.")

    def _leaves_reasoning_open(self, conversation: Conversation) -> bool:
        if not self.reasoning:
            return False
        opener, closer = self.reasoning
        begun = text_of(conversation.messages[-1].get("content"), "") if conversation.continue_final_message else ""
        return self._prompt_end.endswith(opener) or (begun.lstrip().startswith(opener) and closer not in begun)

    def _calls_rule(self, lark: LarkBuilder) -> str:
        schemas = {name: without_lookaround(self._schemas[name]) for name in self._choice.names or self._schemas}
        return lark.rule(self._syntax.grammar(lark, schemas, self._choice.parallel))

    def _reasoning_rule(self, lark: LarkBuilder) -> str:
        """A model that reasons may do so freely before the constrained part."""
        if not self.reasoning or self._prompt_end.endswith(self.reasoning.closer):
            return ""
        opener, closer = self.reasoning
        opened = self.starts_in_reasoning
        # Qwen3-Coder has the token and never thinks, so the template must know of it too.
        if not opened and not (opener in self._tokenizer.added_tokens and closer in self._template):
            return ""
        thought = lark.text_until(closer) + r" /\n{1,2}/?"
        return thought if opened else f"({lark.literal(opener)} {thought})?"
