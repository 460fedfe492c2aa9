"""Keeps finished responses in memory, within the store's share of the pool."""

import json
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jaxinfer.serve.errors import HttpError
from jaxinfer.serve.memory import Share
from jaxinfer.serve.wire import Json

# What Python spends on an entry and on an item, beyond their JSON.
_ENTRY_BYTES = 1024
_ITEM_BYTES = 192


class StoredItem(NamedTuple):
    id: str
    json: bytes


@dataclass(frozen=True)
class Stored:
    """It has the whole conversation, so it can be continued when the responses before it have gone."""

    json: bytes
    inputs: list[StoredItem]
    outputs: list[StoredItem]

    @cached_property
    def nbytes(self) -> int:
        return _ENTRY_BYTES + len(self.json) + items_bytes(self.inputs) + items_bytes(self.outputs)


class ResponseStore:
    """It is used from the event loop alone. The response that was used longest ago makes room."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._entries: OrderedDict[str, Stored] = OrderedDict()

    def put(self, response_id: str, entry: Stored) -> bool:
        """False if it is larger than the whole store."""
        if entry.nbytes > self._share.limit_bytes:
            return False
        while not self._share.try_take(entry.nbytes):
            self.delete(next(iter(self._entries)))
        self._entries[response_id] = entry
        return True

    def get(self, response_id: str, param: str | None = None) -> Stored:
        if response_id not in self._entries:
            raise _not_found(f"response {response_id!r:.80}", param)
        self._entries.move_to_end(response_id)
        return self._entries[response_id]

    def output_item(self, item_id: str) -> StoredItem:
        response_id = response_id_of(item_id)
        outputs = self.get(response_id).outputs if response_id in self._entries else []
        if item := next((item for item in outputs if item.id == item_id), None):
            return item
        raise _not_found(f"output item {item_id!r:.80}", "input")

    def delete(self, response_id: str) -> None:
        self._share.give_back(self.get(response_id).nbytes)
        del self._entries[response_id]


def output_item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:04x}"


def response_id_of(item_id: str) -> str:
    return f"resp_{item_id.partition('_')[2][:32]}"


def to_bytes(value: Json) -> bytes:
    """UTF-8 is shorter than escapes. It has no form for a lone surrogate, for which Python's escape is JSON's."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def stored_items(items: Iterable[Json]) -> list[StoredItem]:
    return [StoredItem(item["id"], to_bytes(item)) for item in items]


def items_bytes(items: Iterable[StoredItem]) -> int:
    return sum(_ITEM_BYTES + 4 * len(item.id) + len(item.json) for item in items)


def _not_found(what: str, param: str | None) -> HttpError:
    message = (
        f"There is no stored {what}. It was never stored, was deleted, made room for newer ones, or is from before a "
        "restart. Send the whole conversation as input."
    )
    code = "previous_response_not_found" if param == "previous_response_id" else None
    return HttpError(404, message, code=code, param=param)
