"""A vision tower matched with its checkpoint, and with the language model that it feeds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import Checkpoint
from jaxinfer.formats.towers import PROCESSOR, PROJECTOR
from jaxinfer.formats.transforms import with_estimated_tensors
from jaxinfer.models.config import ConfigFields, ModelConfig
from jaxinfer.models.sharding import divide
from jaxinfer.models.stored_weights import StoredWeights, check_shapes, weights_of
from jaxinfer.models.vision.tower import Tower, TowerConfig, TowerFamily
from jaxinfer.models.weights import Matrix, Weight
from jaxinfer.ops.text_attention import TextAttentionShape
from jaxinfer.quant.encoding import PAGE_TOKENS

# Kernels skip padding and plain XLA does not, so a small image gets programs of its own.
_SIZE_RATIO, _FEWEST_TOKENS = 4, 64


@dataclass(frozen=True)
class TowerDescription(StoredWeights):
    tower: Tower
    source: Checkpoint
    """As its files have it."""

    @cached_property
    def weights(self) -> list[Weight]:
        return [weight for block in self.tower.blocks for weight in weights_of(block)]

    @cached_property
    def token_buckets(self) -> tuple[int, ...]:
        """The sizes that a tile is padded to, ascending."""
        sizes = [self.tower.format.most_tokens]
        while not self.tower.has_one_size and sizes[0] // _SIZE_RATIO >= _FEWEST_TOKENS:
            sizes.insert(0, sizes[0] // _SIZE_RATIO)
        return tuple(sizes)

    def weight_bytes(self, devices: int) -> int:
        return sum(sum(self.array_bytes(weight, devices)) for weight in self.weights)

    def attention(self, devices: int) -> TextAttentionShape | None:
        if (heads := self.tower.heads) is None:
            return None
        queries, keys = (divide(axis, devices).width for axis in (heads.queries(1), heads.keys(1)))
        return TextAttentionShape(PAGE_TOKENS * queries, keys, heads.size, None)

    def products(self, devices: int) -> set[tuple[int, int, int]]:
        """The rows, inputs and outputs of each kind of matmul, for the largest tile. A projector has a row a token."""
        shards = ((each, self.shards(each, devices)) for each in self.weights if isinstance(each, Matrix))
        tokens, patches = self.tower.format.most_tokens, self.tower.most_patches
        return {
            (tokens if weight.sources[0].startswith("mm.") else patches, own.inputs.width, own.outputs.width)
            for weight, own in shards
        }


def describe_tower(
    source: Checkpoint, families: Sequence[TowerFamily], text: ModelConfig, most_tokens: int | None
) -> TowerDescription:
    """`families` are those that suit the language model. Its own comes first."""
    projector_type = source.config.get(PROJECTOR)
    family = next((each for each in families if projector_type in (None, each.projector_type)), None)
    if family is None:
        raise CheckpointError(f"{source.name} is a tower of the kind {projector_type!r:.40}, for another model.")

    def canonical(name: str) -> str:
        for pattern, replacement in () if projector_type else family.renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    tensors = {canonical(name): tensor for name, tensor in source.tensors.items()}
    tensors |= family.restore(tensors, bool(projector_type))
    whole = ConfigFields(source.config)
    given = whole.section("vision_config").values
    own = {family.synonyms.get(name, name): value for name, value in given.items() if value is not None}
    vision = ConfigFields({**family.defaults, **own}, "vision_config.")
    tower = family.build(TowerConfig(whole, vision, whole.section(PROCESSOR), text, tensors, most_tokens))
    if tower.is_absurd:
        raise CheckpointError(f"An image would have {tower.most_patches:,} patches. Lower --image-max-tokens.")

    weights = [weight for block in tower.blocks for weight in weights_of(block)]
    shapes = {name: shape for weight in weights for name, shape in weight.shapes.items()}
    roles = {name: weight.role for weight in weights for name in weight.shapes}
    if not tensors:  # Quantizers leave a tower as it is.
        unquantized = replace(source, config={"dtype": source.config.get("dtype")})
        return TowerDescription(with_estimated_tensors(unquantized, shapes, roles), tower, source)
    checkpoint = replace(source, tensors=tensors)
    check_shapes(checkpoint, shapes, "The tower may be for another model, or another size of it.")
    needed = {name: replace(tensors[name], role=role) for name, role in roles.items()}
    return TowerDescription(replace(checkpoint, tensors=needed), tower, source)
