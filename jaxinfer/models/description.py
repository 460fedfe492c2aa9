"""A checkpoint matched with its architecture: all that can be known without reading a weight."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from jaxinfer.models.adapters import AdapterSlots
from jaxinfer.models.block import Block, PartKind
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.detached_experts import experts_of
from jaxinfer.models.pooling import Pooling, read_pooling
from jaxinfer.models.sharding import MatrixShards
from jaxinfer.models.state import Pool, State
from jaxinfer.models.stored_weights import StoredWeights, weights_of
from jaxinfer.models.tables import RowFormat, Table, TableReader
from jaxinfer.models.vision.description import TowerDescription
from jaxinfer.models.weights import Matrix, Weight
from jaxinfer.ops.workspace import Need, Scratch
from jaxinfer.quant.encoding import Encoding, round_up

SECTOR_BYTES = 4096


class Product(NamedTuple):
    """A matrix that tokens are multiplied by, or a stack of which each token chooses some."""

    encoding: Encoding
    weights: int
    matrices: int
    chosen: int
    least_bytes: int
    """Of one whole matrix, in its file or once loaded."""


@dataclass(frozen=True)
class Part:
    """A block or the head, as the planner sees it. Sizes are for one device, padding and replicas included."""

    kind: PartKind
    weight_bytes: int
    packed_bytes: int
    """In a file, where every array starts on a sector."""
    active_bytes: int
    """What decoding one token reads."""
    widest_input: int
    widest_output: int
    """The most values per token that one matmul of the part takes and gives, summed over the experts it uses."""
    products: tuple[Product, ...]
    needs: tuple[Need, ...]
    states: tuple[int, ...]
    """Those of `ModelDescription.states` that it uses."""
    shared: tuple[tuple[int, int], ...]
    """For each weight that a later part has too, the next such part and the bytes."""
    repeated_by: int | None
    """The next block that has all of this block's weights, as the next pass of a looped layer does."""
    experts: int = 0
    """How many it has, if they can be placed one by one."""
    expert_bytes: int = 0
    """Of each."""

    @property
    def unshared_bytes(self) -> int:
        """What no later part has. Over all parts, each weight then counts once."""
        return self.weight_bytes - sum(size for _, size in self.shared)


@dataclass(frozen=True)
class ModelDescription(StoredWeights):
    config: ModelConfig
    decoder: Decoder
    """Abstract: its weights are placeholders."""
    builder: Callable[[ModelConfig], Decoder]
    mtp_builder: Callable[[ModelConfig], Decoder] | None = None
    """Set if the checkpoint's own head for guessing is to be loaded."""
    holds_mtp: bool = False
    adapters: AdapterSlots | None = None
    tower: TowerDescription | None = None
    """Whether it is loaded is up to the plan."""
    why_no_tower: str | None = None
    """Set if the checkpoint has one that is not to be used."""
    _parts: dict[int, tuple[Part, ...]] = field(default_factory=dict, init=False, repr=False)

    @property
    def states(self) -> tuple[State, ...]:
        return self.decoder.states

    @property
    def pools(self) -> tuple[Pool, ...]:
        """Pages with no window come first, and slots last."""
        return self.decoder.pools

    @cached_property
    def pooling(self) -> Pooling:
        return read_pooling(self.config)

    @cached_property
    def tables(self) -> tuple[RowFormat, ...]:
        tensors = self.checkpoint.tensors
        return tuple(RowFormat(table, tensors[table.sources[0]].encoding) for table in self.decoder.tables)

    @cached_property
    def table_bytes(self) -> int:
        return sum(self.checkpoint.tensors[name].stored_bytes for form in self.tables for name in form.table.sources)

    def open_tables(self) -> tuple[TableReader, ...]:
        return tuple(TableReader(form, self.checkpoint.tensors) for form in self.tables)

    @cached_property
    def mtp(self) -> "ModelDescription | None":
        if self.mtp_builder is None:
            return None
        return ModelDescription(self.checkpoint, self.config, self.mtp_builder(self.config), self.mtp_builder)

    @cached_property
    def origins(self) -> tuple[int, ...]:
        """For each part, the first of those that it repeats, or else itself. The two are always placed together."""
        origins = list(range(len(self.decoder.parts)))
        for index, part in enumerate(self.parts(1)):
            if part.repeated_by:
                origins[part.repeated_by] = origins[index]
        return tuple(origins)

    @cached_property
    def cuts(self) -> tuple[int, ...]:
        """The parts that a pipeline's next group may start with: a layer's first, unless state is shared across it.

        A layer that runs again goes back to the group that has its weights, so it starts none.
        """
        users: defaultdict[int, list[int]] = defaultdict(list)
        for origin, numbers in zip(self.origins, self.decoder.state_numbers, strict=True):
            for number in numbers:
                users[number].append(origin)
        spanned = {index for own in users.values() for index in range(min(own), max(own))}
        ends = (end for end in self.decoder.layer_ends[:-1] if end not in spanned)
        return tuple(end + 1 for end in ends if self.origins[end + 1] > end)

    def build(self, context_tokens: int) -> Decoder:
        """A new abstract decoder, whose RoPE suits this context."""
        return self.builder(replace(self.config, context_tokens=context_tokens))

    def weight_bytes(self, devices: int) -> int:
        return sum(part.unshared_bytes for part in self.parts(devices))

    def parts(self, devices: int) -> tuple[Part, ...]:
        if devices not in self._parts:
            parts: list[Part] = []
            next_uses: dict[Weight, int] = {}
            for index, module in reversed(list(enumerate(self.decoder.parts))):
                weights = weights_of(module)
                parts.append(self._part(index, module, {weight: next_uses.get(weight) for weight in weights}, devices))
                next_uses |= dict.fromkeys(weights, index)
            self._parts[devices] = tuple(reversed(parts))
        return self._parts[devices]

    def _part(self, index: int, module: Any, next_uses: Mapping[Weight, int | None], devices: int) -> Part:
        matrices = {weight: self.shards(weight, devices) for weight in next_uses if isinstance(weight, Matrix)}
        sizes = {weight: self.array_bytes(weight, devices) for weight in next_uses}

        def active_bytes(weight: Weight) -> int:
            if not isinstance(weight, Matrix):
                return sum(sizes[weight]) // (weight.experts or 1)
            choices = matrices[weight].outputs.width if module.kind == "embedding" else len(weight.sources)
            return sum(sizes[weight]) * weight.chosen // choices

        expanded = sum(
            weight.chosen * shards.outputs.width
            for weight, shards in matrices.items()
            if shards.split == "output" and shards.gathered_inputs is None
        )
        next_parts = set(next_uses.values())
        mixture = experts_of(module) if len(next_parts) == 1 else None
        experts = mixture.router.experts if mixture and mixture.router.chosen < mixture.router.experts else 0
        return Part(
            kind=module.kind,
            weight_bytes=sum(map(sum, sizes.values())),
            packed_bytes=sum(round_up(size, SECTOR_BYTES) for own in sizes.values() for size in own),
            active_bytes=sum(map(active_bytes, sizes)),
            widest_input=max((weight.chosen * shards.inputs.width for weight, shards in matrices.items()), default=0),
            widest_output=max(expanded, self.config.hidden_size * max((w.chosen for w in matrices), default=1)),
            products=() if module.kind == "embedding" else tuple(self._product(*each) for each in matrices.items()),
            needs=(*module.needs(devices), *map(_decoding, module.tables)) if isinstance(module, Block) else (),
            states=self.decoder.state_numbers[index],
            shared=tuple((later, sum(sizes[weight])) for weight, later in next_uses.items() if later),
            repeated_by=next_parts.pop() if len(next_parts) == 1 and module.kind != "embedding" else None,
            experts=experts,
            expert_bytes=sum(sum(sizes[w]) for w in weights_of(mixture.mlps)) // experts if mixture and experts else 0,
        )

    def _product(self, weight: Matrix, shards: MatrixShards) -> Product:
        tensor = self.checkpoint.tensors[weight.sources[0]]
        least_bytes = min(tensor.stored_bytes, tensor.encoding.nbytes(*tensor.shape))
        least_bytes = least_bytes * weight.outputs.size // tensor.shape[0]
        weights = shards.outputs.width * shards.inputs.width
        return Product(tensor.encoding, weights, len(weight.sources), weight.chosen, least_bytes)


def _decoding(table: Table) -> Need:
    """A table's rows in float32, as they are decoded and as the block gets them."""
    return Scratch(2 * 4 * table.rows_per_token * table.width)
