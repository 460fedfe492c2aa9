"""What the chat protocols share: from a conversation to a running request, and from its outputs to parsed pieces."""

from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace
from itertools import groupby

from jaxinfer.engine.outputs import CompletionOutput
from jaxinfer.engine.sampling_params import SamplingParams, StructuredOutputsParams
from jaxinfer.serve.exchange import Exchange
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.prompt import PreparedPrompt
from jaxinfer.text.reasoning import Reasoning
from jaxinfer.text.tools.syntax import ToolCall
from jaxinfer.text.turn import Piece, ReplyParser, Turn


async def start_turn(
    exchange: Exchange, conversation: Conversation, params: SamplingParams, *, add_special_tokens: bool = False
) -> list[ReplyParser]:
    """Submits the request, and gives a parser for each of its choices."""

    def prepare() -> tuple[PreparedPrompt, Turn, str | None]:
        prompt = exchange.service.prepare_prompt(conversation, params, add_special_tokens=add_special_tokens)
        assert prompt.turn
        return prompt, prompt.turn, prompt.turn.grammar()

    exchange.admit(params.n)
    prompt, turn, grammar = await exchange.in_thread(prepare)
    final = replace(
        params,
        structured_outputs=StructuredOutputsParams(grammar=grammar) if grammar else None,
        skip_special_tokens=params.skip_special_tokens and not turn.needs_special_tokens,
    )
    await exchange.submit([prompt], final)
    return [turn.parser() for _ in range(params.n)]


async def parsed_outputs(
    exchange: Exchange, parsers: list[ReplyParser]
) -> AsyncGenerator[tuple[CompletionOutput, list[Piece]], None]:
    async for _, output in exchange.outputs():
        for choice in output.outputs:
            yield choice, parse(choice, parsers[choice.index])


def parse(choice: CompletionOutput, parser: ReplyParser) -> list[Piece]:
    return list(_joined(parser.push(choice.text, last=choice.finish_reason is not None)))


def _joined(pieces: list[Piece]) -> Iterable[Piece]:
    for kind, run in groupby(pieces, type):
        if kind is ToolCall:
            yield from run
        elif kind in (str, Reasoning):
            text = "".join(piece.text if isinstance(piece, Reasoning) else str(piece) for piece in run)
            yield Reasoning(text) if kind is Reasoning else text
