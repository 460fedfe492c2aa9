"""What the chat protocols share: from a conversation to a running request, and from its outputs to parsed pieces."""

from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

from jaxinfer.engine.outputs import CompletionOutput
from jaxinfer.engine.sampling_params import SamplingParams, StructuredOutputsParams
from jaxinfer.errors import PromptTooLongError
from jaxinfer.serve.exchange import Exchange
from jaxinfer.serve.fields import RequestFields
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.effort import LEVELS, follows_effort
from jaxinfer.text.prompt import PreparedPrompt
from jaxinfer.text.reasoning import Reasoning
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tools.parser import Piece
from jaxinfer.text.tools.syntax import ToolCall, ToolCallArguments, ToolCallStart
from jaxinfer.text.turn import Turn

WholePiece = str | Reasoning | ToolCall

# For templates with no grades of effort. Their models think at length unasked, so the higher levels set no limit.
_THINKING_TOKENS = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}


class ChoiceReader:
    """Reads one choice of a turn, either as a stream or whole."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self._parser = turn.parser()
        self._streamed_calls = 0

    @property
    def has_calls(self) -> bool:
        return self._parser.call_count > 0

    @property
    def left_a_call_unfinished(self) -> bool:
        """The client then holds part of a call, and must be told that the reply was cut, whatever ended it."""
        return self._streamed_calls > self._parser.call_count

    def read(self, choice: CompletionOutput) -> list[Piece]:
        pieces = list(_joined(self._push(choice)))
        self._streamed_calls += sum(isinstance(piece, ToolCallStart) for piece in pieces)
        return pieces

    def read_whole(self, choice: CompletionOutput) -> list[WholePiece]:
        """A call that is not whole is left out."""
        return list(_joined(piece for piece in self._push(choice) if isinstance(piece, WholePiece)))

    def _push(self, choice: CompletionOutput) -> list[Piece]:
        is_cut = choice.finish_reason == "length" or isinstance(choice.stop_reason, str)
        return self._parser.push(choice.text, last=choice.finish_reason is not None, cut=is_cut)


async def count_prompt_tokens(exchange: Exchange, conversation: Conversation) -> int:
    """The count is exact for any conversation that could fit the context, and an estimate for one far over it."""
    conversation = await exchange.with_images(conversation)
    try:
        return len((await exchange.in_thread(exchange.service.prompts.encode, conversation)).token_ids)
    except PromptTooLongError as error:
        return error.tokens


async def start_turn(
    exchange: Exchange, conversation: Conversation, params: SamplingParams, *, add_special_tokens: bool = False
) -> list[ChoiceReader]:
    """Submits the request, and gives a reader for each of its choices."""

    service = exchange.service

    def prepare() -> tuple[PreparedPrompt, Turn, SamplingParams]:
        prompt = service.prepare_prompt(conversation, params, add_special_tokens=add_special_tokens)
        assert prompt.turn
        return (
            prompt,
            prompt.turn,
            params_for_turn(params, prompt.turn, conversation, service.llm.tokenizer, service.fields),
        )

    exchange.admit(params.n)
    conversation = await exchange.with_images(conversation)
    prompt, turn, final = await exchange.in_thread(prepare)
    await exchange.submit([prompt], final)
    return [ChoiceReader(turn) for _ in range(params.n)]


def params_for_turn(
    params: SamplingParams, turn: Turn, conversation: Conversation, tokenizer: Tokenizer, fields: RequestFields
) -> SamplingParams:
    """With the turn's grammar, the markers that its parser needs, and the limit that its effort implies."""
    grammar, budget = turn.grammar(), params.thinking_token_budget
    return replace(
        params,
        structured_outputs=StructuredOutputsParams(grammar=grammar) if grammar else None,
        skip_special_tokens=params.skip_special_tokens and not turn.needs_special_tokens,
        thinking_token_budget=_budget_for_effort(tokenizer, conversation, fields) if budget is None else budget,
    )


async def parsed_outputs(
    exchange: Exchange, readers: list[ChoiceReader]
) -> AsyncGenerator[tuple[CompletionOutput, list[Piece]], None]:
    async for _, output in exchange.outputs():
        for choice in output.outputs:
            yield choice, readers[choice.index].read(choice)


def _budget_for_effort(tokenizer: Tokenizer, conversation: Conversation, fields: RequestFields) -> int | None:
    effort = conversation.template_kwargs.get("reasoning_effort")
    if effort in LEVELS:
        return None if follows_effort(tokenizer, conversation) else _THINKING_TOKENS.get(effort)
    if effort is not None and not any("reasoning_effort" in template for template in tokenizer.chat_templates.values()):
        fields.report_once("reasoning effort", f"is not one of {', '.join(LEVELS)}, so it sets no limit")
    return None


def _joined(pieces: Iterable[Any]) -> Iterable[Any]:
    for kind, run in groupby(pieces, type):
        if kind is str:
            yield "".join(run)
        elif kind in (Reasoning, ToolCallArguments):
            yield kind("".join(piece.text for piece in run))
        else:
            yield from run
