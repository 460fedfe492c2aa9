"""The fixtures of Qwen3.8-Flash-Next and Qwen4. See `oracle.py`."""

import numpy as np
import safetensors.torch
import torch
from transformers.modeling_layers import MtpModel

from tests.data.architectures.make import QWEN3_5, QWEN_EXPERTS, QWEN_VISION, SIZES, auto_class, to_config
from tests.data.architectures.oracle import usual_recipe, write_case, write_gguf
from tests.data.gguf import make_architectures as gguf_maker

# With this many heads, no two groups tie at a score of zero, where transformers' choice is arbitrary.
DENSE = QWEN3_5 | {
    "num_hidden_layers": 2,
    "linear_num_key_heads": 3,
    "partial_rotary_factor": 0.25,
    "hc_count": 3,
    "hc_lowrank": 8,
    "indexer_n_heads": 20,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
}
NGRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 32,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 3,
    "eos_token_id": 82,  # The scored text has it, so n-grams start again there.
}
SPARSE = DENSE | QWEN_EXPERTS | NGRAMS
HEAD_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "mtp_block": "layers.0",
    "hyper_connection_mixer": "hyper_connection_mixer",
}


def recipe(name, tensor):
    """All norms but the gated one add one to their scales. Some decays last for the whole text."""
    usual = usual_recipe(name, tensor)
    if name.endswith("A_log"):
        return usual | {"mean": -2.5, "spread": 1.2}
    return usual | {"mean": 0} if "norm" in name and "linear_attn" not in name else usual


def head_of(model):
    """transformers' MTP head, and the published name of each of its own tensors. Only Qwen4-MoE's config sizes it."""
    config, one_layer = model.config, {"num_hidden_layers": 1, "layer_types": ["indexed_attention"]}
    head_config = to_config(config.get_text_config().to_dict() | one_layer | {"ple_layer_ids": []})
    head_config._attn_implementation = "eager"
    config.get_mtp_config = lambda: head_config
    head = MtpModel(model, 1)
    del config.get_mtp_config
    parts = (name.partition(".") for name in head.layers[0].state_dict())
    return head.eval(), {f"{first}.{rest}": f"mtp.{HEAD_NAMES[first]}.{rest}" for first, _, rest in parts}


def publish(model, tensors):
    """With fused experts and an MTP head."""
    head, names = head_of(model)
    kept = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    fused = {name: tensor for name, tensor in model.state_dict().items() if ".experts." in name}
    return kept | fused | {names[name]: tensor for name, tensor in head.layers[0].state_dict().items()}


def head_scores(fields):
    @torch.no_grad()
    def score(folder, ids):
        options = {"dtype": torch.float32, "attn_implementation": "eager", "use_kernels": False}
        model = auto_class(fields).from_pretrained(folder, config=to_config(fields), **options)
        head, names = head_of(model)
        tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        head.float().layers[0].load_state_dict({name: tensors[published] for name, published in names.items()})
        decoder, streams, ids = model.get_decoder(), [], torch.tensor([ids])
        assert not fields.get("ple_layer_ids") or fields["eos_token_id"] in ids[0, :-3]
        decoder.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
        decoder(ids[:, :-2])
        positions = torch.arange(ids.shape[1] - 2).expand(4, 1, -1)
        table = model.lm_head(head.forward_layer(0, streams[0], positions, None, input_ids=ids[:, 1:-1]))[0]
        logprobs = table.log_softmax(-1).gather(1, ids[0, 2:, None])[:, 0]
        return {"mtp_logprobs": np.round(logprobs.double().numpy(), 5).tolist()}

    return score


def write(name, fields, **options):
    fields = {"model_type": name} | (fields if "text_config" in fields else SIZES | fields)
    write_case(name, fields, recipe=recipe, publish=publish, more=head_scores(fields), **options)


def wrapped(model_type, fields):
    return {"text_config": SIZES | fields | {"model_type": f"{model_type}_text"}, "vision_config": QWEN_VISION}


YARN = QWEN3_5["rope_scaling"] | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
write("qwen4_exp", wrapped("qwen4_exp", SPARSE))
write(
    "qwen4_text",
    DENSE | {"output_gate_type": None, "indexer_compress_ratio": 2},
    variants={"yarn": {"rope_scaling": YARN}},
)
SMALL = gguf_maker.SIZES | SPARSE | {"model_type": "qwen4_exp_text", "eos_token_id": 91, "linear_value_head_dim": 8}
write_gguf("qwen4exp", SMALL, "qwen35", recipe=recipe, publish=publish, more=head_scores(SMALL))
