"""POST /v1/messages and /v1/messages/count_tokens."""

import secrets
from collections.abc import AsyncGenerator, Iterator

from jaxinfer.engine.outputs import CompletionOutput
from jaxinfer.serve.anthropic.requests import CountTokensRequest, MessagesRequest
from jaxinfer.serve.exchange import Exchange, Usage
from jaxinfer.serve.generation import ChoiceReader, WholePiece, count_prompt_tokens, parsed_outputs, start_turn
from jaxinfer.serve.wire import EventStream, Json, named_event
from jaxinfer.text.reasoning import Reasoning
from jaxinfer.text.tools.parser import Piece
from jaxinfer.text.tools.syntax import ToolCall, ToolCallArguments, ToolCallStart

# Clients keep a thinking block only if it is signed. Nothing here checks the signature.
_SIGNATURE = "unsigned"
_NOT_ENDED = {"stop_reason": None, "stop_sequence": None}
_PINGS_PER_DELTA = 24
# For each kind of block: the type of its deltas, and the field that has their text.
_DELTAS: dict[type, tuple[str, str]] = {
    str: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    ToolCall: ("input_json_delta", "partial_json"),
}


async def count_tokens(exchange: Exchange, request: CountTokensRequest) -> Json:
    return {"input_tokens": await count_prompt_tokens(exchange, await exchange.in_thread(request.conversation))}


async def create_message(exchange: Exchange, request: MessagesRequest) -> Json | EventStream:
    conversation, params = await exchange.in_thread(lambda: (request.conversation(), request.params()))
    [reader] = await start_turn(exchange, conversation, params)
    message: Json = {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": exchange.model_name,
        "content": [],
        **_NOT_ENDED,
        "usage": _usage(exchange.usage),
    }
    if request.stream:
        stream = _Stream(exchange, reader)
        return EventStream(stream.events(message), stream.keep_alive, named_event)
    [result] = await exchange.results()
    [choice] = result.outputs
    content = [_block(piece) for piece in await exchange.in_thread(reader.read_whole, choice)]
    return message | {"content": content, **_ending(choice, reader), "usage": _usage(exchange.usage)}


class _Stream:
    def __init__(self, exchange: Exchange, reader: ChoiceReader) -> None:
        self._exchange = exchange
        self._reader = reader
        self._blocks = _BlockEvents()
        self._pings_in_a_row = 0

    async def events(self, message: Json) -> AsyncGenerator[bytes, None]:
        yield named_event({"type": "message_start", "message": message})
        async for choice, pieces in parsed_outputs(self._exchange, [self._reader]):
            events = [event for piece in pieces for event in self._blocks.add(piece)]
            if choice.finish_reason:
                events += [*self._blocks.close(), self._message_delta(_ending(choice, self._reader))]
                events.append({"type": "message_stop"})
            if events:
                self._pings_in_a_row = 0
                yield b"".join(map(named_event, events))

    def keep_alive(self) -> bytes:
        """Claude Code gives up on a stream of nothing but pings. Rarely, then, a delta that changes nothing is sent."""
        self._pings_in_a_row += 1
        if self._pings_in_a_row % _PINGS_PER_DELTA:
            return named_event({"type": "ping"})
        return named_event(self._blocks.empty_delta() or self._message_delta(_NOT_ENDED))

    def _message_delta(self, delta: Json) -> Json:
        return {"type": "message_delta", "delta": delta, "usage": _usage(self._exchange.usage)}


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
                yield self._delta(ToolCall, piece.text)
            case ToolCall():
                yield self._event("stop")
                self._open = None
            case Reasoning():
                if self._open is not Reasoning:
                    yield from self._start(Reasoning, {"type": "thinking", "thinking": "", "signature": ""})
                yield self._delta(Reasoning, piece.text)
            case _:
                if self._open is not str:
                    yield from self._start(str, _block(""))
                yield self._delta(str, piece)

    def empty_delta(self) -> Json | None:
        return self._delta(self._open, "") if self._open else None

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

    def _delta(self, kind: type, text: str) -> Json:
        name, field = _DELTAS[kind]
        return self._event("delta", delta={"type": name, field: text})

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
