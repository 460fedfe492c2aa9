"""One assistant turn in a model's own dialect: the prompt that asks for it, the grammar it obeys, and its parser."""

from dataclasses import replace
from itertools import chain

from jaxinfer.errors import RequestError
from jaxinfer.text.chat_template import choose_template
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.dialect import learn_dialect
from jaxinfer.text.grammar import to_lark
from jaxinfer.text.harmony import HarmonyParser, is_harmony
from jaxinfer.text.lark import LarkBuilder
from jaxinfer.text.messages import normalize_messages, normalize_tools
from jaxinfer.text.reasoning import Reasoning, ReasoningParser, reasoning_syntax_named
from jaxinfer.text.rendering import render_conversation
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tools.grammar import CallGrammar
from jaxinfer.text.tools.parser import Piece, ThoughtParser, ToolCallParser
from jaxinfer.text.tools.pattern import first_marker, has_marker
from jaxinfer.text.tools.schemas import without_lookaround
from jaxinfer.text.tools.syntax import Schemas, ToolCall

_SPACE = r"/[ \n]{1,2}/?"


class ReplyParser:
    """For one choice of one turn."""

    def __init__(
        self, reasoning: ReasoningParser | None, thought: ThoughtParser | None, answer: ToolCallParser
    ) -> None:
        self._reasoning = reasoning
        self._thought = thought
        self._answer = answer
        self.call_count = 0
        """Of whole calls."""

    def push(self, text: str, *, last: bool, cut: bool = False) -> list[Piece]:
        """`cut` says that the reply ends at a limit, and not because the model ended it."""
        pieces: list[Piece] = []
        if reasoning := self._reasoning:
            for part in chain(reasoning.push(text), reasoning.finish() if last else ()):
                if reasoning.is_answering:
                    pieces += self._read_thought("", last=True, cut=True)
                if isinstance(part, str):
                    pieces += self._answer.push(part)
                else:
                    pieces += self._read_thought(part.text) if self._thought else [part]
            if last or reasoning.is_answering:
                pieces += self._read_thought("", last=True, cut=cut or reasoning.is_answering)
        pieces += self._answer.push("" if reasoning else text, last=last, cut=cut)
        self.call_count += sum(isinstance(piece, ToolCall) for piece in pieces)
        return pieces

    def _read_thought(self, text: str, *, last: bool = False, cut: bool = False) -> list[Piece]:
        """Only the first thought may end in calls."""
        pieces = self._thought.push(text, last=last, cut=cut) if self._thought else []
        if last:
            self._thought = None
        return [Reasoning(piece) if isinstance(piece, str) else piece for piece in pieces]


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
        self.images = conversation.images
        self._choice = conversation.tool_choice
        self._constraint = conversation.constraint
        self._tools = normalize_tools(conversation.tools)
        self._schemas: Schemas = {
            tool["function"]["name"]: tool["function"]["parameters"] for tool in self._tools if self._choice.allowed
        }
        self._check_choice()

        template = choose_template(tokenizer.chat_templates, with_tools=bool(self._tools)) or ""
        self._dialect = dialect = learn_dialect(tokenizer, template, tool_call_parser)
        self.reasoning = reasoning_syntax_named(reasoning_parser) if reasoning_parser else dialect.reasoning
        self.prompt = render_conversation(tokenizer, conversation, self._tools, template, dialect.tools)
        self._prompt_end = self.prompt[-256:].rstrip()
        self._template_reasons = self.reasoning is not None and self.reasoning.closer in template
        self.starts_in_reasoning = self._leaves_reasoning_open(conversation)
        self.stop_token_ids = dialect.stop_token_ids(tokenizer.added_tokens)
        """The tokens with which the template ends the model's turn."""
        self.before_answer = "".join(filter(has_marker, (dialect.after_reasoning, dialect.answer_start.strip())))
        """The markup between the end of the reasoning and an answer."""

        around = (dialect.after_reasoning, dialect.answer_start.strip(), dialect.answer_end)
        wrappers = [*dialect.tools.wrappers, *(text for text in around if has_marker(text))]
        self._syntax = replace(dialect.tools, wrappers=tuple(wrappers))
        self.next_thought = ""
        """Where every message ends with the reasoning's closer, the markup from there to another thought."""
        if self.reasoning and self.reasoning.closer in wrappers:
            self.next_thought = dialect.after_reasoning + self.reasoning.opener

    @property
    def needs_special_tokens(self) -> bool:
        """Whether a marker that the parser looks for would be lost if special tokens were skipped."""
        added, special = self._tokenizer.added_tokens, self._tokenizer.special_token_ids
        wrappers = (wrapper for wrapper in self._syntax.wrappers if wrapper not in added)
        markup = "\0".join([*(self.reasoning or ()), *wrappers, self._syntax.markup if self._schemas else ""])
        return any(token in markup for token, id_ in added.items() if id_ in special and token.strip())

    def grammar(self) -> str | None:
        """Lark for the whole reply, or None if the reply is free."""
        try:
            return self._grammar()
        except RecursionError:
            raise RequestError("A tool's schema has too long a chain of $ref for a grammar. Flatten it.") from None

    def _grammar(self) -> str | None:
        choice, constraint = self._choice, self._constraint
        strict = {tool["function"]["name"] for tool in self._tools if tool["function"].get("strict") is True}
        if not (choice.required or constraint or (self._schemas and (strict or choice.names))):
            return None
        # While the model is free to answer, a tool that is not strict may be given any arguments.
        schemas: Schemas = {
            name: without_lookaround(self._schemas[name]) if choice.required or constraint or name in strict else {}
            for name in choice.names or self._schemas
        }
        lark = LarkBuilder(self._tokenizer.added_tokens, self._tokenizer.special_token_ids)
        calls = CallGrammar(lark, self._syntax, schemas, parallel=choice.parallel)
        if choice.required:
            reply = f"{_SPACE} {calls.calls()}"
        elif constraint:
            reply = self._wrapped(lark, lark.nested(to_lark(constraint.kind, constraint.spec)))
            if constraint.or_tool_calls and schemas:
                reply = f"({reply} | {_SPACE} {calls.calls()})"
        else:
            answer = self._wrapped(lark, calls.text(self._schemas))
            if self._dialect.answer_end:  # Calls may be further messages of the same turn.
                answer += f" {calls.calls()}?"
            reply = f"({answer} | {calls.text_then_calls(self._schemas)})"
        return lark.build(f"{self._reasoning_rule(lark)} {reply}")

    def parser(self) -> ReplyParser:
        if is_harmony(self.reasoning, self._syntax):
            is_open = self.starts_in_reasoning
            return ReplyParser(
                None, None, HarmonyParser(self._syntax, self._schemas, self._choice, starts_in_reasoning=is_open)
            )
        reasoning = None
        if self.reasoning:
            recurs = bool(self.next_thought)
            reasoning = ReasoningParser(self.reasoning, opened_by_prompt=self.starts_in_reasoning, recurs=recurs)
        start = self._dialect.answer_start
        return ReplyParser(
            reasoning,
            ThoughtParser(self._syntax, self._schemas, self._choice),
            ToolCallParser(self._syntax, self._schemas, self._choice, answer_start="" if has_marker(start) else start),
        )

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
        begun = normalize_messages(conversation.messages)[-1]["content"] if conversation.continue_final_message else ""
        return self._prompt_end.endswith(opener) or (begun.lstrip().startswith(opener) and closer not in begun)

    def _wrapped(self, lark: LarkBuilder, answer: str) -> str:
        start, end = (
            f"({lark.literal(text)})?" if text else ""
            for text in (self._dialect.answer_start, self._dialect.answer_end)
        )
        return f"{start} {answer} {end}"

    def _reasoning_rule(self, lark: LarkBuilder) -> str:
        """A model that reasons may do so freely before the constrained part."""
        if not self.reasoning:
            return ""
        opener, closer = self.reasoning
        # A closer that ends every message, the user's too, does not show that the prompt has ruled out a thought.
        if self._prompt_end.endswith(closer) and closer != self._dialect.answer_end:
            return ""
        opened = self.starts_in_reasoning
        # Qwen3-Coder has the token and never thinks, so the template must know of it too.
        if not opened and not (first_marker(opener) in self._tokenizer.added_tokens and self._template_reasons):
            return ""
        thought = rf"{lark.text_until(closer)} /\n{{1,2}}/? {lark.literal(self._dialect.after_reasoning)}"
        return thought if opened else rf"(/\n/? {lark.literal(opener)} {thought})?"
