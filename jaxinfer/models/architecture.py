"""What an architecture declares: how to build its model, and how each file format spells it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxinfer.formats.gguf.dialect import GgufDialect
from jaxinfer.formats.safetensors.names import SafetensorsNames
from jaxinfer.models.config import ConfigFields, ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.synonyms import with_synonyms
from jaxinfer.models.vision.tower import TowerFamily

FEATURE_FIELDS = (
    "alibi",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "embedding_multiplier",
    "llama_4_scaling",
    "logits_scaling",
    "n_shared_experts",
    "no_rope_layers",
    "per_layer_config",
    "residual_multiplier",
    "rope_interleaved",
    "shared_expert_intermediate_size",
    "use_bidirectional_attention",
)
"""Config fields that change the maths. Ignoring one that is set would give wrong numbers in silence."""


@dataclass(frozen=True)
class Architecture:
    build: Callable[[ModelConfig], Decoder]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes for fields that a config leaves out."""
    respell: Callable[[ConfigFields], Mapping[str, Any]] = lambda fields: {}
    """From a config with its defaults, the fields that it has under other names or only implies."""
    accepts: Collection[str] = ()
    """Those of `FEATURE_FIELDS` that `build` implements. A config that sets any other is refused."""
    safetensors: SafetensorsNames = field(default_factory=SafetensorsNames)
    gguf: GgufDialect | None = None
    mtp: Callable[[ModelConfig], Decoder] | None = None
    """Builds the head for guessing that its checkpoints may hold, whose canonical names start with `mtp.`."""
    towers: tuple[TowerFamily, ...] = ()
    """The vision towers that it can have. Safetensors hold the first, and an mmproj says which it is."""
    optional_tensors: tuple[str, ...] = ()
    """Prefixes of the canonical names that a checkpoint may hold even when the model is built without them."""
    overflows_float16: bool = False
    context_extension: str = "NTK"
    is_encoder: bool = False
    """Its blocks keep no state, and `build` ends in a `PoolingHead`."""

    def read_config(self, values: Mapping[str, Any]) -> ModelConfig:
        fields = ConfigFields({**self.defaults, **with_synonyms(values)})
        fields = ConfigFields({**fields.values, **self.respell(fields)})
        fields.refuse(*(name for name in FEATURE_FIELDS if name not in self.accepts))
        config = ModelConfig.read(
            fields, overflows_float16=self.overflows_float16, context_extension=self.context_extension
        )
        return replace(config, is_encoder=self.is_encoder)
