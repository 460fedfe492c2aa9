"""POST /v1/messages and /v1/messages/count_tokens."""

import secrets
from collections.abc import AsyncGenerator, Iterator

from jaxinfer.engine.outputs import CompletionOutput
from jaxinfer.serve.anthropic.requests import CountTokensRequest, MessagesRequest
from jaxinfer.serve.exchange import Exchange, Usage
from jaxinfer.serve.generation import ChoiceReader, WholePiece, count_prompt_tokens, parsed_outputs, start_turn
from jaxinfer.serve.wire import EventStream, Json, named_event
from jaxinfer.text.reasoning import Reasoning
from jaxinfer.text.tools.syntax import ToolCall, ToolCallArguments, ToolCallStart
from jaxinfer.text.turn import Piece

# Clients keep a thinking block only if it is signed. Nothing here checks the signature.
_SIGNATURE = "unsigned"


async def count_tokens(exchange: Exchange, request: CountTokensRequest) -> Json:
    return {"input_tokens": await count_prompt_tokens(exchange, await exchange.in_thread(request.conversation))}


async def create_message(exchange: Exchange, request: MessagesRequest) -> Json | EventStream:
    conversation, params = await exchange.in_thread(lambda: (request.conversation(), request.params()))
    [reader] = await start_turn(exchange, conversation, params)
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
        return EventStream(_events(exchange, reader, message), lambda: ping, named_event)
    [result] = await exchange.results()
    [choice] = result.outputs
    content = [_block(piece) for piece in await exchange.in_thread(reader.read_whole, choice)]
    return message | {"content": content, **_ending(choice, reader), "usage": _usage(exchange.usage)}


async def _events(exchange: Exchange, reader: ChoiceReader, message: Json) -> AsyncGenerator[bytes, None]:
    yield named_event({"type": "message_start", "message": message})
    blocks = _BlockEvents()
    async for choice, pieces in parsed_outputs(exchange, [reader]):
        events = [event for piece in pieces for event in blocks.add(piece)]
        if choice.finish_reason:
            events += blocks.close()
            events.append({"type": "message_delta", "delta": _ending(choice, reader), "usage": _usage(exchange.usage)})
        if events:
            yield b"".join(map(named_event, events))
    yield named_event({"type": "message_stop"})


class _BlockEvents:
    """Opens and closes content blocks as the kind of piece changes."""

    def __init__(self) -> None:
        self._index = -1
        self._open: type | None = None

    def add(self, piece: Piece) -> Iterator[Json]:
        match piece:
            case ToolCallStart():
                yield from self._start(ToolCall, _block(ToolCall(piece.name, {})))
            case ToolCallArguments():
                yield self._event("delta", delta={"type": "input_json_delta", "partial_json": piece.text})
            case ToolCall():
                yield self._event("stop")
                self._open = None
            case Reasoning():
                if self._open is not Reasoning:
                    yield from self._start(Reasoning, {"type": "thinking", "thinking": "", "signature": ""})
                yield self._event("delta", delta={"type": "thinking_delta", "thinking": piece.text})
            case _:
                if self._open is not str:
                    yield from self._start(str, _block(""))
                yield self._event("delta", delta={"type": "text_delta", "text": piece})

    def close(self) -> Iterator[Json]:
        """A call that is still open gets no stop, since a client may run a tool as soon as its block stops."""
        if self._open is Reasoning:
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        if self._open in (Reasoning, str):
            yield self._event("stop")
        self._open = None

    def _start(self, kind: type, block: Json) -> Iterator[Json]:
        yield from self.close()
        self._index, self._open = self._index + 1, kind
        yield self._event("start", content_block=block)

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": self._index, **fields}


def _block(piece: WholePiece) -> Json:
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


def _ending(choice: CompletionOutput, reader: ChoiceReader) -> Json:
    if choice.finish_reason == "length" or reader.left_a_call_unfinished:
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if reader.has_calls:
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
