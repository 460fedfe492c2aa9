"""POST /v1/chat/completions."""

import secrets
from collections.abc import AsyncGenerator

from jaxinfer.engine.outputs import CompletionOutput, RequestOutput
from jaxinfer.errors import RequestError
from jaxinfer.serve.exchange import Exchange
from jaxinfer.serve.generation import parse, parsed_outputs, start_turn
from jaxinfer.serve.openai.envelope import Envelope
from jaxinfer.serve.openai.logprobs import LogprobWriter
from jaxinfer.serve.openai.requests import ChatRequest
from jaxinfer.serve.wire import EventStream, Json
from jaxinfer.text.reasoning import Reasoning
from jaxinfer.text.tools.syntax import ToolCall
from jaxinfer.text.turn import Piece, ReplyParser


async def create_chat_completion(exchange: Exchange, request: ChatRequest) -> Json | EventStream:
    if request.stream and request.prompt_logprobs is not None:
        raise RequestError("prompt_logprobs cannot be streamed in a chat.")
    conversation = request.conversation(request.messages, request.constraint())
    params = await exchange.in_thread(request.params)
    parsers = await start_turn(exchange, conversation, params, add_special_tokens=request.add_special_tokens)

    envelope = Envelope(exchange, "chatcmpl")
    tokenizer = exchange.service.llm.tokenizer
    scores = LogprobWriter(tokenizer, request.top_logprobs, as_ids=request.return_tokens_as_token_ids)
    if request.stream:
        return envelope.streamed("chat.completion.chunk", _deltas(exchange, parsers, scores), request.stream_options)
    [result] = await exchange.results()
    return await exchange.in_thread(_whole_reply, envelope, result, parsers, scores)


def _whole_reply(envelope: Envelope, result: RequestOutput, parsers: list[ReplyParser], scores: LogprobWriter) -> Json:
    choices = []
    for choice, parser in zip(result.outputs, parsers, strict=True):
        fields = _message_fields(parse(choice, parser))
        message = {"role": "assistant", "content": None if parser.call_count else "", "refusal": None, **fields}
        choices.append({"message": message, **_choice_fields(choice, parser, scores)})
    reply = envelope.whole("chat.completion", choices)
    if result.prompt_logprobs is not None:
        reply["prompt_logprobs"] = scores.for_prompt(result.prompt_logprobs)
    return reply


async def _deltas(exchange: Exchange, parsers: list[ReplyParser], scores: LogprobWriter) -> AsyncGenerator[Json, None]:
    for index in range(len(parsers)):
        yield {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
    async for choice, pieces in parsed_outputs(exchange, parsers):
        parser, delta = parsers[choice.index], _message_fields(pieces)
        calls = delta.get("tool_calls", [])
        for index, call in enumerate(calls, parser.call_count - len(calls)):
            call["index"] = index
        fields = _choice_fields(choice, parser, scores)
        if delta or choice.logprobs:
            yield {"delta": delta, **fields, "finish_reason": None, "stop_reason": None}
        if choice.finish_reason:  # in a chunk of its own, as some clients read nothing else in that one
            yield {"delta": {}, **fields, "logprobs": None}


def _message_fields(pieces: list[Piece]) -> Json:
    reasoning = "".join(piece.text for piece in pieces if isinstance(piece, Reasoning))
    fields = {
        "reasoning_content": reasoning,
        "content": "".join(piece for piece in pieces if isinstance(piece, str)),
        "tool_calls": [_call(piece) for piece in pieces if isinstance(piece, ToolCall)],
    }
    return {name: value for name, value in fields.items() if value}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments_json}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _choice_fields(choice: CompletionOutput, parser: ReplyParser, scores: LogprobWriter) -> Json:
    return {
        "index": choice.index,
        "logprobs": None if choice.logprobs is None else scores.for_chat(choice.token_ids, choice.logprobs),
        "finish_reason": "tool_calls" if choice.finish_reason == "stop" and parser.call_count else choice.finish_reason,
        "stop_reason": choice.stop_reason,
    }
