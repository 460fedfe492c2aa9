"""POST /v1/responses and /v1/responses/input_tokens."""

import json
import logging
from collections.abc import AsyncGenerator

from jaxinfer.engine.outputs import CompletionOutput
from jaxinfer.errors import RequestError
from jaxinfer.serve import costs, limits
from jaxinfer.serve.exchange import Exchange
from jaxinfer.serve.generation import ChoiceReader, count_prompt_tokens, parsed_outputs, start_turn
from jaxinfer.serve.responses.items import give_ids, read_item, referenced_id
from jaxinfer.serve.responses.requests import InputRequest, Reading, ResponseRequest
from jaxinfer.serve.responses.store import ResponseStore, Stored, StoredItem, items_bytes, stored_items, to_bytes
from jaxinfer.serve.responses.writer import ResponseWriter, usage_of
from jaxinfer.serve.wire import EventStream, Json
from jaxinfer.text.tools.syntax import ToolCall, ToolCallArguments, ToolCallStart

logger = logging.getLogger(__name__)

_FAILURE_CODES = {"invalid_request_error": "invalid_prompt", "rate_limit_error": "rate_limit_exceeded"}


class ResponseCreation:
    def __init__(self, store: ResponseStore) -> None:
        self._store = store
        self._reported_tools: set[str] = set()

    async def count_tokens(self, exchange: Exchange, request: InputRequest) -> Json:
        _, reading = await self._read(exchange, request)
        count = await count_prompt_tokens(exchange, reading.conversation)
        return {"object": "response.input_tokens", "input_tokens": count}

    async def create(self, exchange: Exchange, request: ResponseRequest) -> Json | EventStream:
        params = await exchange.in_thread(request.params)
        items, reading = await self._read(exchange, request)
        inputs = await exchange.in_thread(stored_items, items) if request.store else None
        exchange.hold_bytes(items_bytes(inputs or ()), "its stored copy")
        [reader] = await start_turn(exchange, reading.conversation, params)

        settings = {"model": exchange.model_name, **request.settings(reading.tools)}
        packs_reasoning = "reasoning.encrypted_content" in request.include
        writer = ResponseWriter(settings, reading.toolbox, packs_reasoning=packs_reasoning)
        reply = _Reply(exchange, reader, writer, self._store, inputs)
        return EventStream(reply.events(), reply.keep_alive, reply.fail) if request.stream else await reply.whole()

    async def _read(self, exchange: Exchange, request: InputRequest) -> tuple[list[Json], Reading]:
        """The items of the whole conversation, and what they come to."""
        earlier: list[StoredItem] = []
        given = request.given_items()
        if request.previous_response_id is not None:
            previous = self._store.get(request.previous_response_id, "previous_response_id")
            earlier = previous.inputs + previous.outputs
        if (count := len(earlier) + len(given)) > limits.MAX_MESSAGES:
            raise RequestError(f"The conversation has {count} items; the limit is {limits.MAX_MESSAGES}.")
        given = [self._store.output_item(name) if (name := referenced_id(item)) else item for item in given]

        def load(item: StoredItem) -> Json:
            exchange.hold_bytes(costs.parsed_bytes(item.json), "its earlier responses")
            return json.loads(item.json)

        def read() -> tuple[list[Json], Reading]:
            items = list(map(load, earlier))
            for index, item in enumerate(given):
                items.append(load(item) if isinstance(item, StoredItem) else read_item(item, f"input.{index}"))
            give_ids(items)
            return items, request.read(items, len(earlier))

        items, reading = await exchange.in_thread(read)
        if kinds := reading.toolbox.hosted - self._reported_tools:
            self._reported_tools |= kinds
            logger.warning("Hosted tools do not run here, and are left out of requests: %s.", ", ".join(sorted(kinds)))
        return items, reading


class _Reply:
    def __init__(
        self,
        exchange: Exchange,
        reader: ChoiceReader,
        writer: ResponseWriter,
        store: ResponseStore,
        inputs: list[StoredItem] | None,
    ) -> None:
        """With no `inputs`, the response is not stored."""
        self._exchange = exchange
        self._reader = reader
        self._writer = writer
        self._store = store
        self._inputs = inputs
        self._token_ids: list[int] = []
        self._has_ended = False

    async def whole(self) -> Json:
        [result] = await self._exchange.results()
        [choice] = result.outputs
        self._token_ids = choice.token_ids
        for piece in await self._exchange.in_thread(self._reader.read_whole, choice):
            if isinstance(piece, ToolCall):
                self._writer.add(ToolCallStart(piece.name))
                self._writer.add(ToolCallArguments(piece.arguments_json))
            self._writer.add(piece)
        self._finish(choice)
        return self._writer.response

    async def events(self) -> AsyncGenerator[bytes, None]:
        self._writer.announce("created")
        self._writer.announce()
        yield self._writer.take_events()
        async for choice, pieces in parsed_outputs(self._exchange, [self._reader]):
            self._token_ids += choice.token_ids
            for piece in pieces:
                self._writer.add(piece)
            if choice.finish_reason:
                self._finish(choice)
                self._writer.announce()
            if events := self._writer.take_events():
                yield events

    def keep_alive(self) -> bytes:
        """The protocol has no event for this, and saying again that the response is in progress changes nothing."""
        if not self._has_ended:
            self._writer.announce()
        return self._writer.take_events()

    def fail(self, body: Json) -> bytes:
        if not self._has_ended:
            self._writer.fail(_FAILURE_CODES.get(body["error"]["type"], "server_error"), body["error"]["message"])
            self._end()
            self._writer.announce()
        return self._writer.take_events()

    def _finish(self, choice: CompletionOutput) -> None:
        at_limit = choice.finish_reason == "length"
        usage = usage_of(self._exchange.usage, self._count_reasoning_tokens())
        self._writer.finish(usage, is_cut=at_limit or self._reader.left_a_call_unfinished, at_limit=at_limit)
        self._end()

    def _count_reasoning_tokens(self) -> int:
        """Its markers count too. A thought that is never closed runs to the end."""
        if not self._writer.has_reasoning or not (markers := self._reader.turn.reasoning):
            return 0
        closer, spelled, tail = markers.closer.encode(), self._exchange.service.llm.tokenizer.token_bytes, b""
        for count, token_id in enumerate(self._token_ids, 1):
            if closer in (tail := tail[-len(closer) :] + spelled(token_id)):
                return count
        return len(self._token_ids)

    def _end(self) -> None:
        """Comes before the client hears of the end, since its next request may name this response."""
        self._has_ended, response = True, self._writer.response
        if self._inputs is None:
            return
        outputs = [item for item in response["output"] if "call_id" not in item or item["status"] == "completed"]
        if not self._store.put(self._writer.id, Stored(to_bytes(response), self._inputs, stored_items(outputs))):
            response["store"] = False
