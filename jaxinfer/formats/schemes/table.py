"""Which module reads each `quant_method`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.schemes.awq import Awq
from jaxinfer.formats.schemes.bitsandbytes import BitsAndBytes
from jaxinfer.formats.schemes.compressed_tensors import CompressedTensors
from jaxinfer.formats.schemes.exl2 import Exl2
from jaxinfer.formats.schemes.gptq import Gptq
from jaxinfer.formats.schemes.mxfp4 import Mxfp4
from jaxinfer.formats.schemes.scaled_experts import SCALES, ScaledExperts
from jaxinfer.formats.schemes.scheme import Scheme

SCHEMES: dict[str, Callable[[Mapping[str, Any]], Scheme]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "bitsandbytes": BitsAndBytes,
    "exl2": Exl2,
    "mxfp4": Mxfp4,
}


def find_scheme(config: Mapping[str, Any], tensor_names: Iterable[str] = ()) -> Scheme | None:
    """None for a checkpoint that is not quantized."""
    settings = config.get("quantization_config")
    if not settings:
        tensor_names = list(tensor_names)
        if any(map(SCALES.fullmatch, tensor_names)):
            return ScaledExperts(tensor_names)
        # Early EXL2 checkpoints have their source's config, unchanged.
        return Exl2(config) if any(name.endswith(".q_weight") for name in tensor_names) else None
    older_bitsandbytes = "load_in_4bit" in settings or "load_in_8bit" in settings
    method = str(settings.get("quant_method", "bitsandbytes" if older_bitsandbytes else "unnamed"))
    if (scheme := SCHEMES.get(method.lower().replace("_", "-"))) is None:
        raise CheckpointError(
            f"The quantization method {method[:40]!r} is not supported. "
            f"Get a copy of the model in 16 bits, or in one of: gguf, {', '.join(SCHEMES)}."
        )
    return scheme(config)
