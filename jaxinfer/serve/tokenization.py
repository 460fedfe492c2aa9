"""POST /tokenize and /detokenize, in vLLM's shapes."""

from dataclasses import replace

from jaxinfer.errors import RequestError
from jaxinfer.serve import costs, limits
from jaxinfer.serve.body import Messages, Shape, TokenIds
from jaxinfer.serve.errors import HttpError
from jaxinfer.serve.exchange import Exchange
from jaxinfer.serve.openai.requests import ChatFields
from jaxinfer.serve.service import Service
from jaxinfer.serve.wire import Json
from jaxinfer.text.conversation import Conversation


class TokenizeRequest(ChatFields):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    """By default, added to a prompt and left to the template for messages."""
    return_token_strs: bool = False


class DetokenizeRequest(Shape):
    tokens: TokenIds


async def tokenize(exchange: Exchange, request: TokenizeRequest) -> Json:
    if (request.prompt is None) == (request.messages is None):
        raise RequestError("Give either prompt or messages.")
    conversation = await exchange.with_images(request.conversation(request.messages)) if request.messages else None
    return await exchange.in_thread(_tokenize, exchange.service, request, conversation)


async def detokenize(exchange: Exchange, request: DetokenizeRequest) -> Json:
    _check_length(exchange.service, len(request.tokens), "tokens")
    exchange.hold_bytes(costs.OUTPUT_TOKEN_BYTES * len(request.tokens), "its text")
    return await exchange.in_thread(_detokenize, exchange.service, request.tokens)


def _tokenize(service: Service, request: TokenizeRequest, conversation: Conversation | None) -> Json:
    # A text may be longer than the context here, so its characters are limited instead.
    prompts = service.prompts
    prompts = replace(prompts, reader=replace(prompts.reader, max_model_len=None))
    turn = prompts.render(conversation) if conversation else None
    text = turn.prompt if turn else request.prompt or ""
    _check_length(service, len(text), "characters")
    tokens = prompts.encode(turn or text, add_special_tokens=request.add_special_tokens).token_ids
    prompts.hold.take(costs.OUTPUT_TOKEN_BYTES * len(tokens), "its tokens")
    tokenizer = service.llm.tokenizer
    return {
        "count": len(tokens),
        "max_model_len": service.llm.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(tokenizer.backend.id_to_token, tokens)) if request.return_token_strs else None,
    }


def _detokenize(service: Service, tokens: list[int]) -> Json:
    rows = service.llm.vocab_rows
    if (outside := next((token for token in tokens if not 0 <= token < rows), None)) is not None:
        raise RequestError(f"Token id {outside} is outside the vocabulary of {rows} tokens.")
    return {"prompt": service.llm.tokenizer.decode(tokens)}


def _check_length(service: Service, length: int, unit: str) -> None:
    limit = max(limits.MAX_TOKENIZE_CHARS, 8 * service.llm.max_model_len)
    if length > limit:
        raise HttpError(413, f"The text has {length} {unit}; the limit is {limit}.")
