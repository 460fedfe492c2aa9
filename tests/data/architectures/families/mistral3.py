"""The fixtures of Mistral 3 and Ministral 3. See `oracle.py`."""

from tests.data.architectures.make import SIZES, WINDOW
from tests.data.architectures.oracle import write_case, write_gguf

YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.4,
}
MINISTRAL3 = {"model_type": "ministral3", "head_dim": 32, "rope_parameters": YARN}
VISION = {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4, "patch_size": 2}
WRAPPER = {
    "model_type": "mistral3",
    "vision_config": VISION | dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), 8),
    "tie_word_embeddings": False,
}
SMALL = {"model_type": "mistral", "head_dim": 32, "sliding_window": None}

write_case("ministral3", MINISTRAL3 | {"tie_word_embeddings": True}, variants={"windowed": {"sliding_window": WINDOW}})
write_case(
    "mistral3",
    WRAPPER | {"text_config": SIZES | MINISTRAL3},
    variants={"mistral-small": {"text_config": SIZES | SMALL}},
)
write_gguf("ministral3", MINISTRAL3 | {"rope_parameters": YARN | {"factor": 4.0, "mscale_all_dim": 0.5}}, "tekken")
