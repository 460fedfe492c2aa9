"""Writes how many numbers transformers holds for the text half of each config in `checkpoints/`, on the meta device.

Run it with torch 2.13 and transformers 5.27. Saved buffers, such as a router's selection bias, count too.
"""

import json
from pathlib import Path

import torch
import transformers

HERE = Path(__file__).parent


def count(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    is_wrapper = config.get_text_config() is not config
    auto_class = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto_class.from_config(config)
    parts = model.get_decoder(), model.get_output_embeddings()
    tensors = {id(tensor): tensor for part in parts for tensor in part.state_dict(keep_vars=True).values()}
    return sum(tensor.numel() for tensor in tensors.values() if tensor.is_floating_point())


counts = {folder.name: count(folder) for folder in sorted((HERE.parents[1] / "checkpoints").iterdir())}
(HERE / "parameter_counts.json").write_text(json.dumps(counts, indent=1) + "\n")
