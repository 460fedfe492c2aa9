"""What every reader gives: a config, a tokenizer, and tensors that are described now and read later."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from jaxinfer.formats.changes import Stamp
from jaxinfer.formats.files import Folder, ModelFile
from jaxinfer.quant.encoding import Encoding
from jaxinfer.quant.slicing import join_untiled, untile_outputs
from jaxinfer.quant.tensor import QuantizedTensor
from jaxinfer.text.tokenizer import Tokenizer

Role = Literal["ordinary", "embedding", "head", "router", "gate", "key_value", "scale", "bias", "table", "adapter"]
"""What a model uses a tensor for, which decides how it is quantized. A `scale` or a `bias` loads as plain numbers."""


@dataclass(frozen=True)
class RowReader:
    """A `read_rows` that is quick with scattered rows too. Whatever replaces it leaves no part of it behind."""

    read: Callable[[int, int], QuantizedTensor]
    gather: Callable[[np.ndarray], dict[str, np.ndarray]]
    announce: Callable[[np.ndarray], None] = lambda rows: None

    def __call__(self, start: int, stop: int) -> QuantizedTensor:
        return self.read(start, stop)


@dataclass(frozen=True)
class StoredTensor:
    """Both readers are safe to call from several threads, and hold nothing after they return."""

    shape: tuple[int, ...]
    """`(outputs, inputs)` for a matrix, as transformers has it."""
    encoding: Encoding
    file: str
    stored_bytes: int
    read_rows: Callable[[int, int], QuantizedTensor]
    """Outputs `start` to `stop` of a matrix, packed in numpy. `start` need not begin a tile."""
    read_values: Callable[[], np.ndarray]
    """All of a norm or a bias, as float32."""
    stored_inputs: int | None = None
    """A permuted matrix's inputs, where padding makes them more than `shape` says."""
    role: Role = "ordinary"
    """No file says this. It is set when the checkpoint is matched with its architecture."""

    def gather_rows(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """These outputs of a matrix, as `pack.assemble` takes them."""
        if isinstance(self.read_rows, RowReader):
            return self.read_rows.gather(rows)
        return join_untiled([untile_outputs(self.read_rows(row, row + 1), 0, 1) for row in rows.tolist()])

    def announce_rows(self, rows: np.ndarray) -> None:
        """Starts the disk on rows that are about to be gathered, so that it works on many at once."""
        if isinstance(self.read_rows, RowReader):
            self.read_rows.announce(rows)


@dataclass(frozen=True)
class Checkpoint:
    """Opening one reads headers alone."""

    name: str
    config: Mapping[str, Any]
    """As in transformers' `config.json`, with `text_config` merged in and the saved type under `dtype`."""
    generation_config: Mapping[str, Any]
    """Its `eos_token_id`, if it has one, lists every id that either config gives."""
    tensors: Mapping[str, StoredTensor]
    """By canonical name, which is the name that the architecture builds with. Empty when there is only a config.

    Each expert is a tensor of its own.
    """
    load_tokenizer: Callable[[], Tokenizer]
    quantization: str | None = None
    """What the weights are, as `--quantization` spells it; None for 16 or 32 bits."""
    missing_weights: str | None = None
    """Why the tensors cannot be read, and the fix. Planning and dummy loads go ahead all the same."""
    fetch: Callable[[], None] = lambda: None
    """Downloads what is not on disk yet, after checking for space. Call it before reading a tensor."""
    download_bytes: int = 0
    files: tuple[ModelFile, ...] = ()
    """Those that the tensors are read from."""
    transforms: tuple[str, ...] = ()
    """What is done to the files' weights as they are read."""
    notes: tuple[str, ...] = field(default=())
    gguf_type: str | None = None
    """Such as `Q4_K_M`, for a GGUF that says so."""
    towers: "tuple[Callable[[], Checkpoint], ...]" = ()
    """Each opens a vision tower that may be this model's. The likeliest is first."""
    adapter_folder: Folder | None = None
    """Set if the user named an adapter, of which this is the base."""

    @property
    def stamps(self) -> dict[str, Stamp | None]:
        """By path, as the files were when the checkpoint was opened or fetched."""
        return {os.path.abspath(file.path): file.stamp for file in self.files}

    @property
    def fingerprint(self) -> str:
        """Keys caches, since it changes whenever the config or the tensors' bytes could. Take it after `fetch`."""
        described = self.stamps, self.config, self.transforms
        return hashlib.sha256(json.dumps(described, default=repr).encode()).hexdigest()[:32]
