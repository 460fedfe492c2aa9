"""A run of tokens as the scheduler sees it: how many are known, how many computed, and in which pages."""

from array import array
from collections.abc import Iterable
from hashlib import sha256

from jaxinfer.engine.page_pool import PageTable


class TokenSequence:
    def __init__(self, token_ids: Iterable[int], max_length: int, cache_salt: bytes = b"") -> None:
        self.token_ids = array("i", token_ids)
        self.max_length = max_length
        self.cache_salt = cache_salt
        """Only sequences with the same salt share pages. Salted pages are not kept once their sequences end."""
        self.computed = 0
        """Tokens whose keys and values are in the cache, or will be once the steps in flight have run."""
        self.steps_in_flight = 0
        self.cached_tokens: int | None = None
        """What the prefix cache supplied at its first admission."""
        self.page_tables: list[PageTable] = []
        self._page_keys: list[bytes] = []

    @property
    def lag(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def reusable_tokens(self) -> int:
        """The first position whose logits are still needed. The cache holds no logits, so reuse stops there."""
        return len(self.token_ids) - 1

    def page_keys(self, tokens: int, page_tokens: int) -> list[bytes]:
        """For each full page of the first `tokens`, a collision-resistant hash of it and all before it."""
        keys = self._page_keys
        for start in range(len(keys) * page_tokens, tokens - page_tokens + 1, page_tokens):
            before = keys[-1] if keys else self.cache_salt
            keys.append(sha256(before + self.token_ids[start : start + page_tokens].tobytes()).digest())
        return keys[: tokens // page_tokens]
