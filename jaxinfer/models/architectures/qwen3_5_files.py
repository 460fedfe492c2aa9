"""How files spell Qwen3.5 and Qwen3-Next. The canonical names and order of heads are Qwen3.5's in safetensors."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.formats.gguf.config import Config, expert_config, rope_config, unrotated_config
from jaxinfer.formats.gguf.dialect import NAMES, GgufDialect, Restored, split_gate_up, with_mtp_names
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import FileTensor, Tensors
from jaxinfer.formats.reordering import reorder_inputs, take_outputs
from jaxinfer.formats.safetensors.names import RENAMES, SafetensorsNames
from jaxinfer.models.config import ConfigFields
from jaxinfer.models.delta_net import read_heads

_IN_A_LAYER = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
}
_MODEL_NAMES = NAMES | {"blk.{}." + name: "model.layers.{}." + ours for name, ours in _IN_A_LAYER.items()}
GGUF_NAMES = with_mtp_names(_MODEL_NAMES)
SAFETENSORS_NAMES = SafetensorsNames(
    RENAMES | {r"^model\.mtp\.": "mtp."},
    mlx_norms_plus_one=("_layernorm.weight", "model.norm.weight", ".q_norm.weight", ".k_norm.weight"),
)

_BLOCK_TENSOR = re.compile(r"blk\.(\d{1,9})\.(.+?)(\.weight|\.bias|)")
_FUSED_BY_KEY_HEAD = re.compile(r"(.+\.in_proj_)(qkvz|ba)(\.weight|\.bias)")


def gguf_dialect(name: str, model_type: str) -> GgufDialect:
    return GgufDialect(name, partial(_config, model_type), GGUF_NAMES, _restore)


def split_projections(name: str, tensor: StoredTensor, config: Mapping[str, Any]) -> Mapping[str, StoredTensor]:
    """Qwen3-Next holds in one tensor, a key head at a time, what Qwen3.5 holds in two."""
    if not (match := _FUSED_BY_KEY_HEAD.fullmatch(name)):
        return {name: tensor}
    pieces = _split_by_key_head(name, tensor, config, is_qkvz=match[2] == "qkvz")
    parts = ("qkv", "z") if match[2] == "qkvz" else ("b", "a")
    return {match[1] + part + match[3]: piece for part, piece in zip(parts, pieces, strict=True)}


def _split_by_key_head(
    name: str, tensor: StoredTensor, config: Mapping[str, Any], *, is_qkvz: bool
) -> list[StoredTensor]:
    heads, value_dim = read_heads(ConfigFields(config))
    group = heads.count // heads.kv_count
    sizes = [heads.size] * 2 + [group * value_dim] * 2 if is_qkvz else [group] * 2
    _check_size(name, tensor, 0, heads.kv_count * sum(sizes))
    *first, last = np.split(np.arange(tensor.shape[0]).reshape(heads.kv_count, -1), np.cumsum(sizes[:-1]), axis=1)
    return [take_outputs(tensor, np.concatenate(parts, axis=None)) for parts in (first, [last])]


def _config(model_type: str, keys: Metadata, tensors: Tensors) -> Config:
    config = unrotated_config(keys, tensors)
    config |= rope_config(keys, tensors, config["head_dim"])
    if (sections := keys.numbers("rope.dimension_sections", None)) is not None:
        config["rope_scaling"] = {**(config["rope_scaling"] or {}), "mrope_section": sections.tolist()[:3]}
    mtp_layers = keys.integer("nextn_predict_layers", 0, most=config["num_hidden_layers"] - 1)
    layers = range(config["num_hidden_layers"] - mtp_layers)
    value_heads = keys.integer("ssm.time_step_rank", least=1)
    config |= {
        "model_type": model_type,
        "num_hidden_layers": len(layers),
        "layer_types": ["linear_attention" if f"blk.{i}.ssm_a" in tensors else "full_attention" for i in layers],
        "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel", least=1),
        "linear_num_key_heads": keys.integer("ssm.group_count", least=1),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.integer("ssm.state_size", least=1),
        "linear_value_head_dim": keys.integer("ssm.inner_size", least=value_heads) // value_heads,
        "mtp_num_hidden_layers": mtp_layers,
        "mtp_use_dedicated_embeddings": any(re.search(r"nextn\.(embed_tokens|shared_head_head)", n) for n in tensors),
    }
    if model_type == "qwen3_5_text":
        return config
    return config | {
        **expert_config(keys, "num_experts"),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length", least=1),
        "shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length", least=1),
        "norm_topk_prob": keys.switch("expert_weights_norm", True),
        "mlp_only_layers": [index for index in layers if f"blk.{index}.ffn_gate_inp.weight" not in tensors],
    }


def _restore(name: str, tensor: FileTensor, config: Config) -> Restored:
    if not (match := _BLOCK_TENSOR.fullmatch(name)):
        return {name: tensor.mapped(_less_one) if name == "output_norm.weight" else tensor}
    index, module, ending, layers = int(match[1]), match[2], match[3], config["num_hidden_layers"]
    scope = f"blk.{index}" if index < layers else f"mtp.{index - layers}"
    is_linear = index < layers and config["layer_types"][index] == "linear_attention"
    if module == "ffn_gate_up_exps":
        return split_gate_up(f"{scope}.{module}{ending}", tensor)
    if module in ("ssm_in", "ssm_ba"):
        parts = ("attn_qkv", "attn_gate") if module == "ssm_in" else ("ssm_beta", "ssm_alpha")
        pieces = _split_by_key_head(name, tensor.stored(), config, is_qkvz=module == "ssm_in")
        return {f"{scope}.{part}{ending}": piece for part, piece in zip(parts, pieces, strict=True)}
    unfused = _narrowed(name, tensor, _fused_parts(module, is_linear, config)) or {module: tensor}
    return {f"{scope}.{part}{ending}": _unconverted(name, part, piece, config) for part, piece in unfused.items()}


def _fused_parts(module: str, is_linear: bool, config: Config) -> dict[str, int]:
    """The matrices that the converter may have joined, with their outputs."""
    heads, value_dim = read_heads(ConfigFields(config))
    if module == "attn_qkv_gate":
        return {"attn_qkv": 2 * heads.keys().size + heads.count * value_dim, "attn_gate": heads.count * value_dim}
    if module == "ssm_beta_alpha":
        return {"ssm_beta": heads.count, "ssm_alpha": heads.count}
    if module == "attn_qkv" and not is_linear:
        queries, keys = (config["head_dim"] * config[field] for field in ("num_attention_heads", "num_key_value_heads"))
        return {"attn_q": 2 * queries, "attn_k": keys, "attn_v": keys}
    return {}


def _narrowed(name: str, tensor: FileTensor, outputs: Mapping[str, int]) -> dict[str, FileTensor]:
    if outputs:
        _check_size(name, tensor.stored(), 0, sum(outputs.values()))
    starts = accumulate(outputs.values(), initial=0)
    return {part: tensor.narrowed(start, count) for (part, count), start in zip(outputs.items(), starts, strict=False)}


def _unconverted(name: str, module: str, tensor: FileTensor, config: Config) -> FileTensor | StoredTensor:
    if module.endswith("norm") and module != "ssm_norm":
        return tensor.mapped(_less_one)
    if module == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:
        return replace(tensor, shape=(1, *tensor.shape))
    if module == "ssm_conv1d":
        tensor = replace(tensor, shape=(*tensor.shape[:-1], 1, tensor.shape[-1]))
    restored = tensor if config["model_type"] == "qwen3_next" else _with_heads_by_key(name, module, tensor, config)
    return restored.mapped(_log_of_negative) if module == "ssm_a" and isinstance(restored, FileTensor) else restored


def _with_heads_by_key(name: str, module: str, tensor: FileTensor, config: Config) -> FileTensor | StoredTensor:
    """The converter lists every key head's first value head, then every key head's second, and so on."""
    heads, value_dim = read_heads(ConfigFields(config))
    group = heads.count // heads.kv_count

    def file_heads(ours: np.ndarray) -> np.ndarray:
        return ours % group * heads.kv_count + ours // group

    if module == "ssm_out" and group > 1:
        _check_size(name, tensor.stored(), 1, heads.count * value_dim)
        return reorder_inputs(tensor.stored(), file_heads(np.arange(heads.count)))
    if module not in ("attn_qkv", "ssm_conv1d", "attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
        return tensor
    first = 2 * heads.keys().size if module in ("attn_qkv", "ssm_conv1d") else 0
    width = value_dim if first or module == "attn_gate" else 1
    _check_size(name, tensor.stored(), 0, first + heads.count * width)

    def file_rows(rows: np.ndarray) -> np.ndarray:
        head, within = np.divmod(rows - first, width)
        return np.where(rows < first, rows, first + file_heads(head) * width + within)

    return tensor.reordered(file_rows)


def _less_one(values: np.ndarray) -> np.ndarray:
    return values - 1


def _log_of_negative(values: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(-values, np.finfo(np.float32).tiny))


def _check_size(name: str, tensor: StoredTensor, axis: int, size: int) -> None:
    if tensor.shape[axis : axis + 1] != (size,):
        raise CheckpointError(
            f"{name} in {tensor.file} has the shape {list(tensor.shape)}, and the config calls for {size} "
            f"{'inputs' if axis else 'outputs'}. The file may be damaged: download it again."
        )
