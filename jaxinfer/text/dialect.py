"""Learns how a model writes its turn, by rendering known conversations with its chat template."""

import re
from functools import lru_cache

from jaxinfer.errors import RequestError
from jaxinfer.text.tokenizer import Tokenizer


@lru_cache(maxsize=8)
def end_of_turn_ids(tokenizer: Tokenizer) -> frozenset[int]:
    messages = [{"role": "user", "content": "Ask"}, {"role": "assistant", "content": "ProbeAnswer"}]
    try:
        after = tokenizer.apply_chat_template(messages, add_generation_prompt=False).partition("ProbeAnswer")[2]
    except RequestError:
        return frozenset()
    markers = re.findall(r"<[^<>\s]+>", after)
    return frozenset(tokenizer.added_tokens[marker] for marker in markers[-1:] if marker in tokenizer.added_tokens)
