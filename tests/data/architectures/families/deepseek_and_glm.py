"""The fixtures of DeepSeek V3, GLM-4.7-Flash and GLM-4.5, whose MTP heads transformers scores too. See `oracle.py`."""

import json

import torch
import transformers
from transformers.modeling_layers import MtpModel

from tests.data.architectures.oracle import usual_recipe, write_case, write_gguf

EXPERTS = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
}
GROUPS = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
GLM = EXPERTS | {"model_type": "glm4_moe", "head_dim": 32, "partial_rotary_factor": 0.5, "attention_bias": True}
# A head's matrices are whole tiles, as in real models. DeepSeek's fixture has sizes that are not.
FLASH = EXPERTS | {
    "model_type": "glm4_moe_lite",
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 48,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "mscale": 0.7, "mscale_all_dim": 0.7}
DEEPSEEK = EXPERTS | {
    **GROUPS,
    "model_type": "deepseek_v3",
    "scoring_func": "sigmoid",
    "n_shared_experts": 2,
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "rope_scaling": YARN,
}


def recipe(name, tensor):
    if name.endswith("q_b_proj.weight"):
        name = "q_proj"
    return usual_recipe(name, tensor) | ({"spread": 0.1} if "e_score" in name else {})


def with_head(model, tensors):
    """As published, the head is one more layer like the last, and has copies of the vocabulary's two matrices."""
    last, head = (f"model.layers.{model.config.num_hidden_layers + offset}." for offset in (-1, 0))
    norm, table = tensors["model.norm.weight"], tensors["lm_head.weight"]
    own = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), norm) | {
        "embed_tokens": table,
        "shared_head.head": table,
    }
    own["eh_proj"] = torch.zeros(len(norm), 2 * len(norm))
    layer = {name.replace(last, head): tensor for name, tensor in tensors.items() if name.startswith(last)}
    return tensors | layer | {f"{head}{name}.weight": tensor for name, tensor in own.items()}


@torch.no_grad()
def head_scores(folder, ids):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "use_kernels": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    # transformers knows the head by the layer number that it has in the real models.
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{model.config.num_hidden_layers}.*"]
    model.config.num_mtp_layers, model.config.mtp_mlp_layer_types = 1, ["sparse"]
    head, ids = MtpModel.from_pretrained(model), torch.tensor([ids])
    states = model.model(ids).last_hidden_state[:, :-2]
    states = head.forward_layer(0, states, torch.arange(1, ids.shape[1] - 1)[None], None, input_ids=ids[:, 1:-1])
    scores = model.lm_head(states)[0].log_softmax(-1).gather(1, ids[0, 2:, None])
    return {"mtp_logprobs": [round(value, 5) for value in scores[:, 0].tolist()]}


def as_published(fields):
    """The converter reads fields under their published names, and GLM's special tokens by their text."""

    def prepare(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | fields))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(["[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>"], special_tokens=True)
        tokenizer.save_pretrained(folder)

    return prepare


transformers.logging.set_verbosity_error()
DRAWING = {"recipe": recipe, "publish": with_head}
write_case(
    "glm4_moe",
    GLM | {"use_qk_norm": True},
    variants={"groups": GROUPS, "unnormalised": {"norm_topk_prob": False}},
    more=head_scores,
    **DRAWING,
)
write_case("glm4_moe_lite", FLASH, variants={"halves": {"rope_interleave": False}}, more=head_scores, **DRAWING)
write_case(
    "deepseek_v3",
    DEEPSEEK | {"attention_bias": True},
    variants={"unscaled": {"rope_scaling": None}, "unequal-mscales": {"rope_scaling": YARN | {"mscale": 1.5}}},
    more=head_scores,
    **DRAWING,
)

SMALL = {"n_routed_experts": 4, "num_attention_heads": 2}
LATENT = SMALL | {"num_key_value_heads": 2, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 16}
TWO_GROUPS = {"n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
for name, fields, pre_tokenizer, more in (
    ("glm4moe", GLM | SMALL | {"head_dim": 16}, "glm4", head_scores),
    ("glm4-moe-lite", FLASH | LATENT | {"q_lora_rank": 16}, "glm4", head_scores),
    # The converter drops DeepSeek's head.
    ("deepseek2", DEEPSEEK | LATENT | TWO_GROUPS | {"max_position_embeddings": 128}, "deepseek-v3", None),
):
    write_gguf(name, fields, pre_tokenizer, more=more, prepare=as_published(fields), **DRAWING)
