"""The fixtures of Granite and Granite MoE. See `oracle.py`."""

from tests.data.architectures.oracle import write_case, write_gguf

GRANITE = {
    "model_type": "granite",
    "attention_bias": True,
    "attention_multiplier": 0.17,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.4,
}
EXPERTS = {"model_type": "granitemoe", "num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 32}

write_case("granite", GRANITE | {"mlp_bias": True})
write_case("granitemoe", GRANITE | EXPERTS | {"tie_word_embeddings": True})
write_gguf("granite", GRANITE, "refact")
write_gguf("granitemoe", GRANITE | EXPERTS | {"tie_word_embeddings": True}, "refact")
