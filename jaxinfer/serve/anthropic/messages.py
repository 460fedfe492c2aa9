"""POST /v1/messages and /v1/messages/count_tokens."""

import secrets
from collections.abc import AsyncGenerator, Iterator

from jaxinfer.engine.outputs import CompletionOutput
from jaxinfer.errors import PromptTooLongError
from jaxinfer.serve.anthropic.requests import CountTokensRequest, MessagesRequest
from jaxinfer.serve.exchange import Exchange, Usage
from jaxinfer.serve.generation import parse, parsed_outputs, start_turn
from jaxinfer.serve.wire import EventStream, Json, named_event
from jaxinfer.text.reasoning import Reasoning
from jaxinfer.text.tools.syntax import ToolCall
from jaxinfer.text.turn import Piece, ReplyParser

# Clients keep a thinking block only if it is signed. Nothing here checks the signature.
_SIGNATURE = "unsigned"


async def count_tokens(exchange: Exchange, request: CountTokensRequest) -> Json:
    """The count is exact for any conversation that could fit the context, and an estimate for one far over it."""
    try:
        prompt = await exchange.in_thread(lambda: exchange.service.prompts.encode(request.conversation()))
    except PromptTooLongError as error:
        return {"input_tokens": error.tokens}
    return {"input_tokens": len(prompt.token_ids)}


async def create_message(exchange: Exchange, request: MessagesRequest) -> Json | EventStream:
    conversation, params = await exchange.in_thread(lambda: (request.conversation(), request.params()))
    [parser] = await start_turn(exchange, conversation, params)
    message: Json = {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": exchange.service.model_names[0],
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(exchange.usage),
    }
    if request.stream:
        ping = named_event({"type": "ping"})
        return EventStream(_events(exchange, parser, message), ping, lambda: ping, named_event)
    [result] = await exchange.results()
    [choice] = result.outputs
    content = [_block(piece) for piece in await exchange.in_thread(parse, choice, parser)]
    return message | {"content": content, **_ending(choice, parser), "usage": _usage(exchange.usage)}


async def _events(exchange: Exchange, parser: ReplyParser, message: Json) -> AsyncGenerator[bytes, None]:
    yield named_event({"type": "message_start", "message": message})
    blocks = _BlockEvents()
    async for choice, pieces in parsed_outputs(exchange, [parser]):
        events = [event for piece in pieces for event in blocks.add(piece)]
        if choice.finish_reason:
            events += blocks.close()
            events.append({"type": "message_delta", "delta": _ending(choice, parser), "usage": _usage(exchange.usage)})
        if events:
            yield b"".join(map(named_event, events))
    yield named_event({"type": "message_stop"})


class _BlockEvents:
    """Opens and closes content blocks as the kind of piece changes."""

    def __init__(self) -> None:
        self._index = -1
        self._open: type | None = None

    def add(self, piece: Piece) -> Iterator[Json]:
        empty: Json
        if isinstance(piece, ToolCall):
            empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": piece.arguments_json}
        elif isinstance(piece, Reasoning):
            empty, delta = {"thinking": "", "signature": ""}, {"type": "thinking_delta", "thinking": piece.text}
        else:
            empty, delta = {"text": ""}, {"type": "text_delta", "text": piece}
        if type(piece) is not self._open:
            yield from self.close()
            self._index, self._open = self._index + 1, type(piece)
            yield self._event("start", content_block=_block(piece) | empty)
        yield self._event("delta", delta=delta)
        if isinstance(piece, ToolCall):
            yield from self.close()

    def close(self) -> Iterator[Json]:
        if self._open is Reasoning:
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        if self._open:
            yield self._event("stop")
        self._open = None

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": self._index, **fields}


def _block(piece: Piece) -> Json:
    if isinstance(piece, ToolCall):
        return {
            "type": "tool_use",
            "id": f"toolu_{secrets.token_hex(12)}",
            "name": piece.name,
            "input": piece.arguments,
        }
    if isinstance(piece, Reasoning):
        return {"type": "thinking", "thinking": piece.text, "signature": _SIGNATURE}
    return {"type": "text", "text": piece}


def _ending(choice: CompletionOutput, parser: ReplyParser) -> Json:
    if choice.finish_reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if parser.call_count:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    if isinstance(choice.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
    return {"stop_reason": "end_turn", "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """Unlike OpenAI's count, `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
