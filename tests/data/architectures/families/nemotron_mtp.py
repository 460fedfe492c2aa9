"""Nemotron 3 with its MTP head, which transformers leaves out: its blocks, wired as in vLLM. See `oracle.py`."""

import json

import safetensors.torch
import torch
import transformers

from tests.data.architectures.oracle import write_case, write_gguf

NEMOTRON = {
    "model_type": "nemotron_h",
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "M*E",
    "head_dim": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 8,
    "chunk_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 32,
    "moe_latent_size": 16,
    "num_nextn_predict_layers": 1,
    "mtp_hybrid_override_pattern": "*E",
}
NORMS = ("0.enorm", "0.hnorm", "1.final_layernorm")


def with_head(model, tensors):
    width = model.config.hidden_size
    head = {f"mtp.layers.{name}.weight": torch.ones(width) for name in NORMS}
    head["mtp.layers.0.eh_proj.weight"] = torch.zeros(width, 2 * width)
    for layer in (0, 1):
        like = f"backbone.layers.{layer + 1}."
        head |= {name.replace(like, f"mtp.layers.{layer}."): each for name, each in tensors.items() if like in name}
    return tensors | head


@torch.no_grad()
def head_scores(folder, ids):
    """The model's last two blocks take the head's weights, once they have given their hidden states."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "use_kernels": False}
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder, **options), torch.tensor([ids])
    states = model.model(ids).last_hidden_state[:, :-2]
    stored = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    own = {name.removeprefix("mtp.layers."): each.float() for name, each in stored.items() if name.startswith("mtp.")}
    for part in ("up_proj", "down_proj"):
        experts = range(NEMOTRON["n_routed_experts"])
        own[f"1.mixer.experts.{part}"] = torch.stack([own[f"1.mixer.experts.{each}.{part}.weight"] for each in experts])
    blocks = torch.nn.ModuleList(model.model.layers[1:])
    assert not blocks.load_state_dict(own, strict=False).missing_keys

    def norm(name, x):
        return torch.rms_norm(x, x.shape[-1:], own[f"{name}.weight"], model.config.layer_norm_epsilon)

    joined = torch.cat([norm("0.enorm", model.get_input_embeddings()(ids[:, 1:-1])), norm("0.hnorm", states)], dim=-1)
    x, mask = joined @ own["0.eh_proj.weight"].T, torch.full((joined.shape[1],) * 2, -torch.inf).triu(1)[None, None]
    for block in blocks:
        x = block(x, attention_mask=mask)
    scores = model.lm_head(norm("1.final_layernorm", x))[0].log_softmax(-1).gather(1, ids[0, 2:, None])
    return {"mtp_logprobs": [round(value, 5) for value in scores[:, 0].tolist()]}


def as_published(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | NEMOTRON))


transformers.logging.set_verbosity_error()
write_case("nemotron_h_mtp", NEMOTRON, more=head_scores, publish=with_head)
write_gguf("nemotron-h-mtp", NEMOTRON, "pixtral", more=head_scores, prepare=as_published, publish=with_head)
