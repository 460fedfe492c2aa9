"""OLMo 2's fixtures. See `oracle.py`."""

from tests.data.architectures.oracle import write_case, write_gguf

# Two devices pad the three key heads, and eight hold each of them twice.
write_case(
    "olmo2",
    {
        "model_type": "olmo2",
        "hidden_size": 96,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "attention_bias": True,
    },
)
write_gguf("olmo2", {"model_type": "olmo2", "num_key_value_heads": 2}, "dbrx")
