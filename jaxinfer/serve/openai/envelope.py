"""What surrounds the choices of every OpenAI reply and chunk."""

import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable

from jaxinfer.serve.exchange import Exchange
from jaxinfer.serve.openai.requests import StreamOptions
from jaxinfer.serve.wire import KEEP_ALIVE_COMMENT, EventStream, Json, JsonParts, data_event, json_bytes


class Envelope:
    def __init__(self, exchange: Exchange, id_prefix: str) -> None:
        self._usage = exchange.usage
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": exchange.model_name,
        }

    def whole(self, kind: str, choices: list[Json]) -> Json:
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage_so_far()}

    def around(self, kind: str, choices: list[bytes]) -> JsonParts:
        """As `whole`, for choices that are already encoded."""
        before, opener, after = json_bytes(self.whole(kind, [])).partition(b'"choices":[')
        listed = [part for choice in choices for part in (b",", choice)][1:]
        return JsonParts([before + opener, *listed, after])

    def streamed(
        self,
        kind: str,
        choices: AsyncIterable[Json],
        options: StreamOptions,
        empty_choice: Callable[[], Json | None] = lambda: None,
    ) -> EventStream:
        """`empty_choice` adds nothing to the reply, and keeps the stream alive."""

        def chunk(choice: Json) -> bytes:
            body = {**self._head, "object": kind, "choices": [choice]}
            if options.include_usage:
                body["usage"] = self._usage_so_far() if options.continuous_usage_stats else None
            return data_event(body)

        async def events() -> AsyncGenerator[bytes, None]:
            async for choice in choices:
                yield chunk(choice)
            if options.include_usage:
                yield data_event(self.whole(kind, []))
            yield b"data: [DONE]\n\n"

        def keep_alive() -> bytes:
            return KEEP_ALIVE_COMMENT + (chunk(choice) if (choice := empty_choice()) else b"")

        return EventStream(events(), on_silence=keep_alive)

    def _usage_so_far(self) -> Json:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
