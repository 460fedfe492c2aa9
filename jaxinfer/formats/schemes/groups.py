"""Lays a file's groups of inputs out as ours: side by side, in order, and a multiple of 16 long."""

from dataclasses import dataclass

import numpy as np

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.safetensors.header import FileArray
from jaxinfer.quant.encoding import BLOCK_INPUTS, Encoding, FloatType, ceil_div, round_up

GROUP_MULTIPLE = 16


@dataclass(frozen=True)
class Groups:
    inputs: int
    size: int
    """Inputs per group in the file. The last group may have fewer."""
    shuffled: bool = False
    """Act-order: a tensor says which group each input is in."""

    @staticmethod
    def of(inputs: int, size: int | None, shuffled: bool = False) -> "Groups":
        return Groups(inputs, size, shuffled) if size and size < inputs else Groups(inputs, inputs)

    @staticmethod
    def counted(inputs: int, count: int, configured: int | None, scales: FileArray, shuffled: bool = False) -> "Groups":
        """The scales' shape decides, since a config may set another size for some layers."""
        for size in (configured or inputs, inputs // count if inputs % count == 0 else inputs):
            if ceil_div(inputs, size) == count:
                return Groups.of(inputs, size, shuffled)
        raise CheckpointError(
            f"{scales} has {count} groups, which do not fit {inputs} inputs in groups of {configured}."
        )

    @property
    def count(self) -> int:
        return ceil_div(self.inputs, self.size)

    @property
    def stored_size(self) -> int:
        return round_up(self.size, BLOCK_INPUTS if self.count == 1 else GROUP_MULTIPLE)

    @property
    def permuted(self) -> bool:
        return self.count > 1 and (self.shuffled or self.stored_size != self.size)

    @property
    def stored_inputs(self) -> int:
        return self.inputs + (self.count - 1) * (self.stored_size - self.size)

    def affine(self, bits: int, float_type: FloatType, has_zeros: bool) -> Encoding:
        return Encoding(
            "affine",
            float_type,
            bits=bits,
            group_size=self.stored_size,
            zero_point=0 if has_zeros else 1 << (bits - 1),
            has_zeros=has_zeros,
            permuted=self.permuted,
        )

    def read_permutation(self, group_ids: FileArray | None) -> np.ndarray | None:
        """The input that each stored input holds, or -1 for padding. None if inputs stay where they are."""
        in_order = np.arange(self.inputs) // self.size
        ids = group_ids.read() if group_ids and self.count > 1 else in_order
        if not self.shuffled and not np.array_equal(ids, in_order):
            raise CheckpointError(
                f"{group_ids} shuffles the inputs, but the config does not ask for act-order. "
                'Set `"desc_act": true` and `"static_groups": false` in its `quantization_config`.'
            )
        if not self.permuted:
            return None
        by_group = np.argsort(ids, kind="stable")
        if not np.array_equal(ids[by_group], in_order):
            raise CheckpointError(f"{group_ids} does not give each group {self.size} inputs, which is not supported.")
        permutation = np.full(self.stored_inputs, -1, np.int32)
        permutation[np.arange(self.inputs) + in_order * (self.stored_size - self.size)] = by_group
        return permutation

    def file_bytes(self, outputs: int, bits: int, has_zeros: bool) -> int:
        """With 16-bit scales and packed zeros."""
        return outputs * (self.inputs * bits + self.count * (16 + bits * has_zeros)) // 8
