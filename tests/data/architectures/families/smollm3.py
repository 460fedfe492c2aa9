"""SmolLM3's fixtures. See `oracle.py`."""

from tests.data.architectures.make import WINDOW
from tests.data.architectures.oracle import write_case, write_gguf

SMOLLM3 = {"model_type": "smollm3", "tie_word_embeddings": True}

write_case(
    "smollm3",
    SMOLLM3 | {"no_rope_layer_interval": 2},
    variants={"listed-and-windowed": {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": WINDOW}},
)
write_gguf("smollm3", SMOLLM3 | {"num_hidden_layers": 4}, "smaug-bpe")
