"""Gemma 4's fixtures: each `model_type` has another of its forms. See `oracle.py`."""

import json

import tokenizers
import torch

from tests.data.architectures.make import SIZES, WINDOW
from tests.data.architectures.oracle import usual_recipe, write_case, write_gguf
from tests.data.gguf.make_architectures import TEXT, TOKENS

LOCAL, FULL = "sliding_attention", "full_attention"
ROPES = {
    LOCAL: {"rope_type": "default", "rope_theta": 50.0},
    FULL: {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
}
COMMON = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "layer_types": [LOCAL, FULL],
    "rope_parameters": ROPES,
    "final_logit_softcapping": 4.0,
    "num_kv_shared_layers": 0,
    "tie_word_embeddings": True,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "use_bidirectional_attention": "vision",
}
# Layers 3 and 4 read the caches of 2 and 1.
E_SIZE = {
    "num_hidden_layers": 5,
    "layer_types": [LOCAL, FULL, LOCAL, LOCAL, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "patch_size": 2, "position_embedding_size": 4}
UNIFIED_VISION = {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}


def recipe(name, tensor):
    """Scores are not scaled by the head's size, so the norms of queries and keys are small, as when trained."""
    if name.endswith(("router.scale", "per_expert_scale")):
        return {"mean": 1, "spread": 0.3}
    return {"mean": 0.5, "spread": 0.15} if "q_norm" in name or "k_norm" in name else usual_recipe(name, tensor)


def with_spare_weights(model, tensors):
    """As published, layers that read another's cache have weights for keys and values all the same."""
    spare = {
        name.replace(f"layers.{owner}.", f"layers.{reader}."): torch.zeros_like(tensor)
        for owner, reader in ((2, 3), (1, 4))
        for name, tensor in tensors.items()
        if any(f"language_model.layers.{owner}.self_attn.{part}" in name for part in ("k_", "v_"))
    }
    return tensors | spare


def write_tokenizer(folder):
    """BPE over characters, with bytes for the rest."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>", "<|tool_response>", "<|channel>"]
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=TOKENS - 256 - len(special), limit_alphabet=24)
    trained.train_from_iterator([TEXT], trainer)
    model = json.loads(trained.to_str())["model"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab, merges = {piece: id_ for id_, piece in enumerate(pieces)}, list(map(tuple, model["merges"]))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
    backend.add_special_tokens(special)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    backend.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "extra_special_tokens": special[4:]}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend", **names}))


def wrapped(model_type, text, vision):
    text = {"model_type": f"{model_type}_text", **SIZES, **COMMON, **text, "pad_token_id": 0}
    return {"model_type": model_type, "text_config": text, "vision_config": vision}


rows = {"vocab_size_per_layer_input": SIZES["vocab_size"]}
write_case("gemma4", wrapped("gemma4", E_SIZE | rows, VISION), recipe=recipe, publish=with_spare_weights)
write_case("gemma4_unified", wrapped("gemma4_unified", KEYS_AS_VALUES, UNIFIED_VISION), recipe=recipe)
write_case("gemma4_text", {"model_type": "gemma4_text", **COMMON, **KEYS_AS_VALUES, **EXPERTS}, recipe=recipe)
write_case(
    "gemma4_unified_text",
    {"model_type": "gemma4_unified_text", **COMMON, "attention_bias": True, "tie_word_embeddings": False},
    variants={"stretched": {"rope_parameters": ROPES | {FULL: ROPES[FULL] | {"factor": 4.0}}}},
    recipe=recipe,
)

SMALL = {"model_type": "gemma4_text", **COMMON, "vocab_size": TOKENS, "sliding_window": 8}
drawing = {"recipe": recipe, "prepare": write_tokenizer}
write_gguf("gemma4-moe", SMALL | KEYS_AS_VALUES | EXPERTS | {"num_key_value_heads": 2}, None, **drawing)
SMALL |= E_SIZE | {"vocab_size_per_layer_input": TOKENS, "hidden_size_per_layer_input": 8}
write_gguf("gemma4-e", SMALL, None, flags=["--fuse-qkv"], **drawing)
