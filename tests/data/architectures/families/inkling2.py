"""Inkling 2's fixtures. See `oracle.py`; these need ml_dtypes too."""

import json
import tempfile
from pathlib import Path

from tests.data.architectures.make import SIZES, WINDOW, score
from tests.data.architectures.oracle import usual_recipe, write_case, write_gguf
from tests.data.architectures.packed_experts import write_packed
from tests.data.gguf.make_architectures import TOKENS

SLIDING, FULL = "hybrid_sliding", "hybrid"
# The limits and caps are low, so that they change most values, and the two kinds of layer have unlike heads.
TEXT = {
    "unpadded_vocab_size": 100,
    "vocab_size": 104,
    "intermediate_size": 32,
    "head_dim": 16,
    "swa_num_attention_heads": 3,
    "swa_num_key_value_heads": 3,
    "swa_head_dim": 32,
    "sliding_window_size": WINDOW,
    "d_rel": 4,
    "rel_extent": 27,
    "log_scaling_n_floor": 9,
    "log_scaling_alpha": 0.3,
    "qk_l2_clip_threshold": 4.0,
    "rel_l2_clip_threshold": 2.0,
    "sconv_kernel_size": 4,
    "n_layers_per_attn_res_block": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "route_scale": 2.5,
    "mlp_gate_softcap": 1.5,
    "mlp_up_softcap": 2.0,
    "final_logit_softcapping": 5.0,
    "rms_norm_eps": 1e-3,
    "layer_types": [SLIDING, FULL],
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1} | {
    "text_hidden_size": 64,
    "patch_size": 2,
    "posemb_grid_size": 2,
    "projection_hidden_dim": 8,
}


def loop(start, end, passes):
    section = {"core_start": start, "core_end": end, "num_passes": passes}
    return {"loop_config": section | {"gate_rank": 8, "is_varloop": False}}


def recipe(name, tensor):
    if "quer" in name:  # Scores are divided by the root of the width.
        return {"mean": 0, "spread": 1.0}
    if name.endswith("clip.scale"):
        return {"mean": 1, "spread": 0.3}
    if name.endswith(("rel_logits_proj.proj", "static_w")):
        return {"mean": 0, "spread": 0.5}
    return usual_recipe(name, tensor)


def with_packed_experts(folder, ids):
    with tempfile.TemporaryDirectory() as scratch:
        fields = json.loads((folder / "config-v4.json").read_text())
        return {"packed_logprobs": score(write_packed(folder, Path(scratch)), fields, ids)["logprobs"]}


def wrapped(model_type, text):
    return {"model_type": model_type, "text_config": SIZES | text, "vision_config": VISION, "image_token_id": 0}


LOOPED = TEXT | {"model_type": "inkling2_loop_text"}
PLAIN = TEXT | {"model_type": "inkling2_text"}
# Two spans of two layers run three times, between one span and the half of one.
SEVEN = {"num_hidden_layers": 7, "n_layers_per_attn_res_block": 2, "layer_types": [SLIDING, FULL] * 3 + [SLIDING]}
write_case("inkling2_loop", wrapped("inkling2_loop", LOOPED | SEVEN | loop(2, 6, 3)), recipe=recipe)
write_case(
    "inkling2_loop_text",
    LOOPED | loop(1, 2, 2) | {"layer_types": [FULL, SLIDING], "sconv_kernel_size": 3},
    variants={"four-passes": loop(1, 2, 4)},
    more=with_packed_experts,
    recipe=recipe,
)
ONE = {"num_hidden_layers": 1}
write_case("inkling2", wrapped("inkling2", PLAIN | ONE | {"layer_types": [SLIDING]}), recipe=recipe)
write_case("inkling2_text", PLAIN | ONE | {"layer_types": [FULL]}, recipe=recipe)

SMALL = {"vocab_size": TOKENS + 16, "unpadded_vocab_size": TOKENS, "sliding_window_size": 8, "n_routed_experts": 3}
SMALL |= {"swa_num_attention_heads": 1, "swa_num_key_value_heads": 1, "intermediate_size": 16}
THREE = {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
write_gguf("inkling2_loop", LOOPED | SMALL | THREE | loop(1, 3, 2), "inkling2", recipe=recipe)
write_gguf("inkling2", PLAIN | SMALL, "inkling2", recipe=recipe)
