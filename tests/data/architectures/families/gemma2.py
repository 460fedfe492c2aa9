"""Gemma 2's fixtures. See `oracle.py`."""

from tests.data.architectures.make import WINDOW
from tests.data.architectures.oracle import usual_recipe, write_case, write_gguf
from tests.data.gguf.make_architectures import TOKENS

# The caps are low, so that they change most scores.
GEMMA2 = {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}


def recipe(name, tensor):
    """Gemma adds one to a norm's scale."""
    return usual_recipe(name, tensor) | {"mean": 0}


write_case(
    "gemma2",
    GEMMA2 | {"head_dim": 32, "sliding_window": WINDOW, "query_pre_attn_scalar": 24},
    variants={"uncapped": {"attn_logit_softcapping": None, "final_logit_softcapping": None}},
    recipe=recipe,
)
SMALL = {"vocab_size": TOKENS, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}
write_gguf("gemma2", GEMMA2 | SMALL | {"tie_word_embeddings": True}, None, recipe=recipe)
