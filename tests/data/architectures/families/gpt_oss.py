"""gpt-oss's fixtures, whose experts are 16-bit in `gpt_oss` and MXFP4 in `gpt_oss-mxfp4`. See `oracle.py`."""

import json
import shutil
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.data.architectures import make, oracle

STACKS = ("gate_up_proj", "down_proj")
YARN = {"rope_type": "yarn", "factor": 4.0, "truncate": False, "original_max_position_embeddings": 32}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 5, "num_experts_per_tok": 2, "rope_scaling": YARN}
QUANTIZATION = {
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
    "quant_method": "mxfp4",
}


def recipe(name, tensor):
    """Gates and up projections are large enough to be clamped at 7, and sinks to take a share of the attention."""
    if name.endswith("_blocks"):
        return {"dtype": "uint8", "integers": [0, 256]}
    if name.endswith("_scales"):
        return {"dtype": "uint8", "integers": [123, 126] if "gate_up" in name else [118, 121]}
    if name.endswith(STACKS):
        return {"mean": 0, "spread": round((4 if "gate_up" in name else 0.2) / tensor.shape[1] ** 0.5, 4)}
    if name.endswith(("_bias", "sinks")):
        return {"mean": 2 * name.endswith("sinks"), "spread": 0.7}
    return oracle.usual_recipe(name, tensor)


def packed(model, tensors):
    """The names and shapes in which the models are published."""
    for name in [name for name in tensors if name.endswith(STACKS)]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.empty(experts, outputs, inputs // 32, 16, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.empty(experts, outputs, inputs // 32, dtype=torch.uint8)
    return tensors


def score_unpacked(folder, fields, ids):
    """transformers' own function unpacks the experts, in float32."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        parts = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(*parts, dtype=torch.float32).contiguous()
    with tempfile.TemporaryDirectory() as scratch:
        safetensors.torch.save_file(tensors, Path(scratch) / "model.safetensors", {"format": "pt"})
        shutil.copy(folder / "config.json", scratch)
        return make.score(scratch, fields, ids)


def mark_as_packed(folder):
    for file in folder.glob("config*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": QUANTIZATION}) + "\n")


TINY = GPT_OSS | {"head_dim": 32, "sliding_window": make.WINDOW}
oracle.write_case("gpt_oss", TINY, variants={"tuned": {"swiglu_limit": 2.0, "swiglu_alpha": 0.8}}, recipe=recipe)

oracle.score = score_unpacked
oracle.write_case("gpt_oss-mxfp4", TINY, recipe=recipe, publish=packed)
mark_as_packed(make.HERE / "gpt_oss-mxfp4")
SMALL = GPT_OSS | {"head_dim": 16, "sliding_window": 8, "rope_scaling": YARN | {"factor": 2.0}}
oracle.write_gguf("gpt-oss", SMALL, "gpt-4o", recipe=recipe, publish=packed, prepare=mark_as_packed)
