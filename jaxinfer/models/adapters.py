"""Adds LoRA adapters to any model, from outside.

All adapters' factors for a projection lie side by side in two ordinary weights. So they are sharded, planned and
offloaded with their block, and a row of the batch picks its adapter by keeping only that one's ranks.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from flax import nnx

from jaxinfer.errors import CheckpointError, UsageError
from jaxinfer.formats.checkpoint import Checkpoint, StoredTensor
from jaxinfer.formats.computed import computed_tensor
from jaxinfer.formats.peft import Adapter
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.layers import Contract, Expand, LowRank
from jaxinfer.models.weights import Matrix
from jaxinfer.quant.encoding import FloatType


@dataclass(frozen=True)
class AdapterSlots:
    """A request that names no adapter has slot 0, which is empty unless the model itself is an adapter."""

    targets: Mapping[str, tuple[int, ...]]
    """The shape of each matrix that can be adapted."""
    float_type: FloatType
    held: Mapping[int, Adapter] = field(default_factory=dict)
    names: Mapping[str, int] = field(default_factory=dict)
    """The slots of `--lora-modules`."""
    spare: range = range(0)
    """The slots whose adapters change while the model runs. Each has `spare_rank` ranks for every target."""
    spare_rank: int = 0

    def owners(self, matrix: str) -> tuple[int, ...]:
        """The slot of each rank of a matrix's factors."""
        ranks = {slot: each.factors[matrix].rank for slot, each in self.held.items() if matrix in each.factors}
        ranks |= dict.fromkeys(self.spare, self.spare_rank)
        return tuple(slot for slot in sorted(ranks) for _ in range(ranks[slot]))

    def check(self, adapter: Adapter, base_name: str, most_rank: int | None) -> None:
        for name, (down, up, _) in adapter.factors.items():
            module = name.removesuffix(".weight")
            if name not in self.targets:
                raise CheckpointError(
                    f"The adapter {adapter.name} changes {module:.200}, which {base_name} lacks, or which is not one "
                    "of its plain projections. If it is for another base, name that one. Otherwise merge the two."
                )
            if (shape := (up.shape[0], down.shape[1])) != self.targets[name]:
                raise CheckpointError(
                    f"The adapter {adapter.name} is for another base: its {module} is {list(shape)}, and that of "
                    f"{base_name} is {list(self.targets[name])}. Name the model that it was trained on."
                )
        if most_rank and adapter.rank > most_rank:
            raise UsageError(
                f"The adapter {adapter.name} has rank {adapter.rank}, and --max-lora-rank is {most_rank}. Raise it."
            )


def adaptable_shapes(decoder: Decoder) -> dict[str, tuple[int, ...]]:
    return {name: shape for _, own in _projections(decoder) for weight in own for name, shape in weight.shapes.items()}


def adapted(decoder: Decoder, slots: AdapterSlots) -> Decoder:
    """Changes the abstract decoder."""
    for projection, weights in list(_projections(decoder)):
        owners = {name: own for weight in weights for name in weight.sources if (own := slots.owners(name))}
        if owners:
            projection.low_rank = nnx.data(LowRank(weights, owners))
    decoder.has_adapters = True
    return decoder


def with_factors(checkpoint: Checkpoint, decoder: Decoder, slots: AdapterSlots) -> Checkpoint:
    """With the tensors that an adapted decoder needs."""
    tensors = dict(checkpoint.tensors)

    def describe(weight: Matrix, matrices: Sequence[str], factor: int) -> dict[str, StoredTensor]:
        [(name, shape)] = weight.shapes.items()
        tensor = computed_tensor(shape, "the adapters", partial(_joined, slots, matrices, factor), slots.float_type)
        return {name: replace(tensor, role="adapter")}

    for projection, weights in _projections(decoder):
        if (low_rank := projection.low_rank) is not None:
            matrices = [weights[index].sources[0] for index, *_ in low_rank.targets]
            tensors |= describe(low_rank.down.get_value(), list(dict.fromkeys(matrices)), 0)
            for up, matrix in zip(low_rank.ups.get_value(), matrices, strict=True):
                tensors |= describe(up, [matrix], 1)
    return replace(checkpoint, tensors=tensors)


def _joined(slots: AdapterSlots, matrices: Sequence[str], factor: int) -> np.ndarray:
    """Every slot's first or second factor, for one matrix after another. Unused ranks are zeros."""
    rows = []
    for matrix in matrices:
        owners = slots.owners(matrix)
        rows.append(ranks := np.zeros((len(owners), slots.targets[matrix][1 - factor]), np.float32))
        for slot, adapter in slots.held.items():
            if matrix in adapter.factors:
                down, up = adapter.read(matrix)
                ranks[owners.index(slot) :][: len(down)] = up.T if factor else down
    return np.concatenate(rows).T if factor else np.concatenate(rows)


def _projections(decoder: Decoder) -> Iterator[tuple[Expand | Contract, Sequence[Matrix]]]:
    """Routed experts have rows of their own, and routers run apart from their block when experts are on disk."""
    for _, module in nnx.iter_modules(decoder.blocks):
        if isinstance(module, Expand | Contract):
            weights = module.weights.get_value() if isinstance(module, Expand) else (module.weight.get_value(),)
            if not any(weight.stacked or weight.role in ("router", "embedding") for weight in weights):
                yield module, weights
