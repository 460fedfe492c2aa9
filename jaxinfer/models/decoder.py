"""A whole language model: an embedding, layers of blocks, and a head."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxinfer.errors import RequestError
from jaxinfer.models.batch import BatchFormat
from jaxinfer.models.block import Block, call_shared
from jaxinfer.models.blocks import Embedding, Head
from jaxinfer.models.chunk import Chunk
from jaxinfer.models.layers import choose_adapters
from jaxinfer.models.state import State
from jaxinfer.models.tables import TableReader
from jaxinfer.quant.encoding import PAGE_TOKENS, FloatType, ceil_div


class Decoder(nnx.Module):
    """The engine runs the parts one stage at a time. Calling the module runs whole sequences, and keeps no cache."""

    def __init__(self, embedding: Embedding, layers: Sequence[Sequence[Block]], head: Head) -> None:
        self.embedding = embedding
        self.blocks = nnx.List([block for layer in layers for block in layer])
        self.head = head
        self.dtype: FloatType = "float32"
        self.layer_ends = tuple(accumulate(map(len, layers)))
        """The index in `parts` of each layer's last block."""

        declared = [jax.tree.leaves(block.state) for block in (embedding, *self.blocks)]
        owned: dict[str, State] = {}
        for state in (state for states in declared for state in states):
            if owned.setdefault(state.name, state) != state:
                raise ValueError(f"Two blocks declare {state.name} differently: {owned[state.name]} and {state}.")
        numbers = {name: number for number, name in enumerate(owned)}
        self.states = tuple(owned.values())
        self.state_numbers = (*(tuple(numbers[state.name] for state in states) for states in declared), ())
        """For each of `parts`, which of `states` it uses."""
        self.pools = tuple(sorted({state.pool for state in self.states}, key=lambda pool: (pool[0], pool[1] or 0)))
        self.ropes = tuple(dict.fromkeys(rope for block in self.blocks for rope in block.ropes))
        self.tables = tuple(dict.fromkeys(table for block in self.blocks for table in block.tables))
        self.table_readers: tuple[TableReader, ...] = ()
        """One for each of `tables`, in a model that is loaded to be called."""
        self.has_adapters = False
        self.input_width = max(block.input_width for block in self.blocks)

    @property
    def parts(self) -> list[Any]:
        return [self.embedding, *self.blocks, self.head]

    def __call__(self, token_ids: ArrayLike, *, return_hidden_states: bool = False) -> Any:
        """float32 logits `[..., tokens, vocab]` for ids `[..., tokens]`.

        With `return_hidden_states`, also a tuple as transformers gives it: the embeddings, then each layer's output,
        the last of them after the final norm.
        """
        forward = partial(Decoder._forward, return_hidden_states=return_hidden_states)
        if jax.sharding.get_abstract_mesh().explicit_axes:  # The layers leave it to XLA to place activations.
            forward = jax.sharding.auto_axes(forward, out_sharding=jax.P())
        return forward(self, self._checked(token_ids))

    def _forward(self, ids: Array, *, return_hidden_states: bool) -> Any:
        count, length = ids.size // ids.shape[-1], ids.shape[-1]
        pages = np.arange(count * ceil_div(length, PAGE_TOKENS)).reshape(count, -1).tolist()
        chunks = [
            Chunk([0] * length, 0, [[index] if pool.per_sequence else pages[index] for pool in self.pools])
            for index in range(count)
        ]
        tables = tuple(reader.format for reader in self.table_readers)
        form = BatchFormat(
            self.pools, self.ropes, count, length, self.dtype, tables=tables, has_adapters=self.has_adapters
        )
        batch = form.unpack(form.pack(chunks, ids.size), ids.size)
        words = tuple(
            jax.pure_callback(reader.read_sequences, like, ids.reshape(count, length), vmap_method="sequential")
            for reader, like in zip(self.table_readers, batch.table_words, strict=True)
        )
        batch = replace(batch, token_ids=ids.reshape(-1), table_words=words)

        hidden, outputs = None, []
        states: dict[int, Any] = {}
        last_uses = {number: index for index, numbers in enumerate(self.state_numbers) for number in numbers}
        for index, (block, numbers) in enumerate(zip(self.parts[:-1], self.state_numbers, strict=False)):
            states |= {number: self._zeros(number, count, length) for number in numbers if number not in states}
            hidden = run_block(block, hidden, states, numbers, batch)
            states = {number: state for number, state in states.items() if last_uses[number] > index}
            if return_hidden_states and (index == 0 or index in self.layer_ends):
                outputs.append(self.head.stream(hidden))
        logits = call_shared(self.head, hidden).reshape(*ids.shape, -1)
        if not return_hidden_states:
            return logits
        outputs[-1] = self.head.final_state(hidden)
        return logits, tuple(output.reshape(*ids.shape, -1) for output in outputs)

    def _checked(self, token_ids: ArrayLike) -> Array:
        ids = jnp.asarray(token_ids)
        if ids.ndim == 0 or ids.size == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise RequestError(f"Token ids must be integers [..., tokens]; got {ids.dtype} of shape {ids.shape}.")
        if not isinstance(ids, jax.core.Tracer):
            values = np.asarray(ids)
            if (outside := values[(values < 0) | (values >= self.head.vocab_size)]).size:
                raise RequestError(f"Token id {outside[0]} is outside the vocabulary of {self.head.vocab_size}.")
        return ids.astype(jnp.int32)

    def _zeros(self, number: int, sequences: int, length: int) -> Any:
        state, devices = self.states[number], self.head.ops.devices
        entries = sequences * (1 if state.pool.per_sequence else ceil_div(length, PAGE_TOKENS))
        return jax.tree.map(lambda array: jnp.zeros(*array.whole(devices)), state.arrays(entries, self.dtype, devices))


def run_block(block: Block, hidden: Any, states: Any, numbers: Sequence[int], batch: Any) -> Any:
    """Gives the block the entries of `states` that it declared, and puts back what it returns."""
    declared: Any = jax.tree.structure(block.state)
    if batch.format.has_adapters:
        block = jax.tree.map(lambda weight: weight, block)
        choose_adapters(block, batch.adapter_slots)
    hidden, state = call_shared(block, hidden, declared.unflatten(states[number] for number in numbers), batch)
    for number, written in zip(numbers, declared.flatten_up_to(state), strict=True):
        states[number] = written
    return hidden
