"""Tiny random models, written on the spot."""

import json
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jaxinfer.models.architectures import ARCHITECTURES

SPECIAL_TOKENS = ["<s>", "</s>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TINY = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "torch_dtype": "float16",
}


def write_tiny_model(folder, model_type="llama", *, seed=0, **config):
    """A checkpoint with a chat template and a tokenizer of 258 tokens: <s>, </s> and the bytes."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {**TINY, "model_type": model_type, **config}
    (folder / "config.json").write_text(json.dumps(config))

    architecture = ARCHITECTURES[model_type]
    decoder = architecture.build(architecture.read_config(config))
    shapes = {
        name: shape for weight in [*jax.tree.leaves(decoder), *decoder.tables] for name, shape in weight.shapes.items()
    }
    random = np.random.default_rng(seed)

    def values(name, shape):
        if "norm" in name or len(shape) == 1:
            return ("norm" in name) + 0.2 * random.standard_normal(shape)
        return random.standard_normal(shape) * (2 if "embed" in name or "head" in name else 1) / shape[1] ** 0.5

    save_file(
        {name: values(name, shape).astype(np.float16) for name, shape in shapes.items()}, folder / "model.safetensors"
    )
    _write_tokenizer(folder)
    return folder


def _write_tokenizer(folder):
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
