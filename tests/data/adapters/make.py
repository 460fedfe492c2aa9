"""Writes random adapters for the tiny checkpoints with PEFT, and what PEFT makes of each in float32.

python -m tests.data.adapters.make

Run it from the repository's root, with torch 2.13, transformers 5.27 and peft 0.22.
"""

import json
import shutil
from pathlib import Path

import peft
import torch
import transformers

from tests.seeded import ARCHITECTURES

HERE = Path(__file__).parent
ADAPTERS = {
    "all": ("llama", {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}),
    "attention": ("llama", {"r": 8, "lora_alpha": 4, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]}),
    "patterns": (
        "llama",
        {
            "r": 2,
            "lora_alpha": 2,
            "target_modules": ["k_proj", "o_proj", "down_proj"],
            "layers_to_transform": [1],
            "rank_pattern": {"down_proj": 5},
            "alpha_pattern": {r"layers\.1\.self_attn\.o_proj": 6},
        },
    ),
    **{
        family: (family, {"r": 2, "lora_alpha": 3, "target_modules": targets})
        for family, targets in {
            "phi3": "all-linear",
            "gemma3": ["q_proj", "v_proj", "up_proj"],
            "gemma4": r".*language_model.*(_proj|per_layer_input_gate)",
            "qwen3_5": r".*language_model.*_proj.*",
            "qwen3_next": r".*attn\..*_proj.*",
            "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
        }.items()
    },
}


@torch.no_grad()
def write(name, base, settings):
    folder, source = HERE / name, ARCHITECTURES / base
    is_wrapper = "vision_config" in json.loads((source / "config.json").read_text())
    kind = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    model = peft.get_peft_model(kind.from_pretrained(source, dtype=torch.float32), peft.LoraConfig(**settings)).eval()
    model.peft_config["default"].base_model_name_or_path = f"tests/data/architectures/{base}"
    torch.manual_seed(len(name))
    for key, factor in model.named_parameters():
        if "lora_" in key:
            factor.normal_(0, 0.15)
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    ids = torch.tensor(json.loads((source / "expected.json").read_text())["ids"])
    logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    expected = {"base": base, "ids": ids.tolist(), "logprobs": [round(each, 5) for each in logprobs.tolist()]}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for name, (base, settings) in ADAPTERS.items():
        write(name, base, settings)
