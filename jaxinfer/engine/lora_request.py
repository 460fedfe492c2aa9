"""How a caller names an adapter. It imports no JAX, so that the server starts at once."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """As in vLLM. An adapter is known by its name in `lora_modules`, or else by its files, and never by its id."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] = ""
