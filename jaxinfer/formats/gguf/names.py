"""Gives a GGUF's tensors their canonical names, and transformers' conventions."""

import re
from collections.abc import Iterator
from dataclasses import replace

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.gguf.architectures import MAX_EXPERTS, Architecture, Config, Tensors
from jaxinfer.formats.gguf.config import CONFIG_TENSORS
from jaxinfer.formats.gguf.header import MAX_TENSORS, damaged
from jaxinfer.formats.gguf.tensors import FileTensor

MODEL_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}

_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>.+)\.(?P<parameter>weight|bias)")
_STACKED_EXPERTS = re.compile(r"ffn_(gate|up|down)_exps")
_ONE_EXPERT = re.compile(r"ffn_(gate|up|down)\.(\d+)")


def rename_tensors(tensors: Tensors, architecture: Architecture, config: Config) -> dict[str, FileTensor]:
    """A name that means nothing here stays as it is, so that the model can refuse it."""
    renamed: dict[str, FileTensor] = {}
    for name, tensor in tensors.items():
        if name in CONFIG_TENSORS:
            continue
        for new_name, piece in _rename(name, tensor, architecture, config) or [(name, tensor)]:
            if new_name in renamed:
                raise damaged(tensor.file, f"it holds {new_name} twice")
            renamed[new_name] = piece
        if len(renamed) > MAX_TENSORS:
            raise damaged(tensor.file, f"it holds over {MAX_TENSORS:,} tensors")
    return renamed


def _rename(name: str, tensor: FileTensor, architecture: Architecture, config: Config) -> list[tuple[str, FileTensor]]:
    if not (match := _NAME.fullmatch(name)):
        return []
    layer, module, parameter = match.groups()
    if module.endswith("_norm"):
        tensor = replace(tensor, added=architecture.added_to_norms)
    if layer is None:
        return [(f"{MODEL_NAMES[module]}.{parameter}", tensor)] if module in MODEL_NAMES else []
    pieces = _layer_pieces(name, module, tensor, architecture, config)
    return [(f"model.layers.{layer}.{new_module}.{parameter}", piece) for new_module, piece in pieces]


def _layer_pieces(
    name: str, module: str, tensor: FileTensor, architecture: Architecture, config: Config
) -> Iterator[tuple[str, FileTensor]]:
    if module in architecture.layer_names:
        yield architecture.layer_names[module], tensor
    elif module in ("attn_q", "attn_k", "attn_v", "attn_qkv"):
        yield from _attention_inputs(name, module.removeprefix("attn_"), tensor, architecture, config)
    elif module in LAYER_NAMES:
        yield LAYER_NAMES[module], tensor
    elif expert := _ONE_EXPERT.fullmatch(module):
        yield f"mlp.experts.{expert[2]}.{expert[1]}_proj", tensor
    elif stack := _STACKED_EXPERTS.fullmatch(module):
        if len(tensor.shape) != 3 or tensor.shape[0] > MAX_EXPERTS:
            raise damaged(tensor.file, f"the stack of experts {name} cannot have the shape {tensor.shape}")
        yield from ((f"mlp.experts.{index}.{stack[1]}_proj", piece) for index, piece in enumerate(tensor.unstacked()))


def _attention_inputs(
    name: str, letters: str, tensor: FileTensor, architecture: Architecture, config: Config
) -> Iterator[tuple[str, FileTensor]]:
    """Queries, keys or values, or all three in one tensor."""
    head_size = config["head_dim"]
    outputs = [
        head_size * config["num_attention_heads" if letter == "q" else "num_key_value_heads"] for letter in letters
    ]
    if tensor.shape[0] != sum(outputs):
        expected = (sum(outputs), *tensor.shape[1:])
        raise CheckpointError(
            f"{tensor.file.name}: {name} has the shape {tensor.shape}, but its heads need {expected}."
        )
    for position, letter in enumerate(letters):
        piece = tensor.narrowed(sum(outputs[:position]), outputs[position])
        if architecture.pairs_rotary_rows and letter != "v":
            piece = replace(piece, paired_head_size=head_size)
        yield LAYER_NAMES[f"attn_{letter}"], piece
