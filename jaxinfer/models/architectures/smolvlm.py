"""SmolVLM, which transformers also calls Idefics3: Llama behind a SigLIP tower."""

from dataclasses import replace

from jaxinfer.formats.safetensors.names import RENAMES, SafetensorsNames
from jaxinfer.models.architectures.llama import LLAMA

# A GGUF of it says that it is Llama.
SMOLVLM = replace(LLAMA, safetensors=SafetensorsNames({r"^model\.text_model\.": "model.", **RENAMES}), gguf=None)
