"""Writes the first layers of a large model as a GGUF file of random 4-bit weights, for against_llama_cpp.py.

Matrices are Q4_K, or Q4_0 where a row is no whole number of its blocks. gpt-oss has its experts in MXFP4.
The vocabulary shrinks with the depth, so that the head takes the same share of a step as in the whole model.
Run it from the repository's root with `PYTHONPATH=.`, since the tensors' names and shapes come from the tests.
"""

import argparse
import json
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import real_widths
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from jaxinfer.formats.configs import normalize_configs
from jaxinfer.quant.encoding import round_up
from tests.planner.shapes import CHECKPOINTS
from tests.rigs import headers

PERIODS = {"qwen3.8-27b": 4, "gemma-4-26b-a4b": 6, "gpt-oss-20b": 4, "glm-4.7-flash": 5}
"""A few layers, among which is every kind."""
Q4_K_BLOCK = np.dtype([("scale", "<f2"), ("offset", "<f2"), ("subscales", "u1", 12), ("codes", "u1", 128)])
CODE_MEAN, CODE_SPREAD = 7.5, 16 / 12**0.5


def shortened(config: dict[str, Any], layers: int) -> dict[str, Any]:
    return config | {
        "num_hidden_layers": layers,
        "mtp_num_hidden_layers": 0,
        "vocab_size": round_up(config["vocab_size"] * layers // config["num_hidden_layers"], 64),
    }


def random_q4_k(shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    """Weights are centred, with a spread of `1 / sqrt(inputs)`, so that a matmul keeps its activations' size."""
    count = prod(shape) // gguf.QK_K
    blocks = generator.integers(0, 1 << 64, count * Q4_K_BLOCK.itemsize // 8, np.uint64).view(Q4_K_BLOCK)
    scale = shape[-1] ** -0.5 / CODE_SPREAD
    blocks["scale"], blocks["offset"] = scale, scale * CODE_MEAN
    blocks["subscales"] = [0x01] * 8 + [0x11] * 4  # All sixteen of the packed six-bit factors are 1.
    return blocks.view(np.uint8).reshape(*shape[:-1], -1)


def random_blocks(kind: Type, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    """Q4_0 or MXFP4, with about the same spread. A block is a scale, and then 16 bytes of codes."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (prod(shape) // size, block_bytes), np.uint8)
    scale = shape[-1] ** -0.5 / CODE_SPREAD
    blocks[:, :-16] = np.float16([scale]).view(np.uint8) if kind == Type.Q4_0 else 127 + round(np.log2(scale))
    return blocks.reshape(*shape[:-1], -1)


def random_floats(module: str, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    if module.endswith("norm"):
        return np.ones(shape, np.float32)
    if module == "ssm_a":  # The state must decay, but not so fast that it underflows into slow denormals.
        return -generator.uniform(0.01, 0.1, shape).astype(np.float32)
    return generator.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Text is encoded byte by byte. The other tokens only give the head its size."""
    kinds = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    kinds |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    kinds |= {f"▁word{token}": TokenType.NORMAL for token in range(len(kinds), size)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_token_scores([0.0] * size)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def qwen_writer(path: Path, config: dict[str, Any], generator: np.random.Generator) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, headers.ARCHITECTURES[config["model_type"]])
    headers.add_keys(writer, config)
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_sections([*config["rope_parameters"]["mrope_section"], 0])
    for name, shape, kind in headers.tensor_shapes(config, lambda *_: Type.Q4_K):
        module = name.rpartition(".")[2]
        data = random_q4_k(shape, generator) if kind == Type.Q4_K else random_floats(module, shape, generator)
        writer.add_tensor(name + {"ssm_a": "", "ssm_dt": ".bias"}.get(module, ".weight"), data, raw_dtype=kind)
    return writer


def listed_writer(path: Path, config: dict[str, Any], generator: np.random.Generator) -> gguf.GGUFWriter:
    model = getattr(real_widths, config["model_type"])(config, config["num_hidden_layers"])
    writer, hidden = gguf.GGUFWriter(path, model.architecture), config["hidden_size"]
    keys = {
        "block_count": len(model.layers),
        "context_length": config["max_position_embeddings"],
        "embedding_length": hidden,
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
    }
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, list: writer.add_array}
    for key, value in (keys | model.keys).items():
        adders[type(value)](f"{model.architecture}.{key}", value)

    tables = ["token_embd"] if config["tie_word_embeddings"] else ["token_embd", "output"]
    shapes = {f"{name}.weight": (config["vocab_size"], hidden) for name in tables} | {"output_norm.weight": (hidden,)}
    shapes |= {f"blk.{index}.{name}": shape for index, own in enumerate(model.layers) for name, shape in own.items()}
    for name, shape in (shapes | model.others).items():
        if name.endswith((".bias", "gate_inp.weight")):
            writer.add_tensor(name, random_floats(name, shape, generator))
        elif len(shape) == 1:
            writer.add_tensor(name, np.ones(shape, np.float32))
        elif model.architecture == "gpt-oss" and "_exps" in name:
            writer.add_tensor(name, random_blocks(Type.MXFP4, shape, generator), raw_dtype=Type.MXFP4)
        elif shape[-1] % gguf.QK_K:
            writer.add_tensor(name, random_blocks(Type.Q4_0, shape, generator), raw_dtype=Type.Q4_0)
        else:
            writer.add_tensor(name, random_q4_k(shape, generator), raw_dtype=Type.Q4_K)
    return writer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the file to write")
    parser.add_argument("--model", choices=PERIODS, default="qwen3.8-27b")
    parser.add_argument("--layers", type=int, help=f"a multiple of the model's default: {PERIODS}")
    arguments = parser.parse_args()
    period, file = PERIODS[arguments.model], CHECKPOINTS / arguments.model / "config.json"
    config, _ = normalize_configs(arguments.model, json.loads(file.read_text()), {})
    if (layers := arguments.layers or period) not in range(period, config["num_hidden_layers"] + 1, period):
        parser.error(f"--layers must be a multiple of {period}, up to {config['num_hidden_layers']}")
    if not arguments.output.parent.is_dir():
        parser.error(f"{arguments.output.parent} is not a folder")

    config = shortened(config, layers)
    make_writer = qwen_writer if config["model_type"] == "qwen3_5" else listed_writer
    writer = make_writer(arguments.output, config, np.random.default_rng(0))
    add_vocabulary(writer, config["vocab_size"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
