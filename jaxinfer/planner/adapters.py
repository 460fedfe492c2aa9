"""What the plan says of LoRA adapters, whose weights count with their blocks'."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxinfer.errors import UsageError
from jaxinfer.units import FLOAT32_BYTES, format_bytes

if TYPE_CHECKING:
    from jaxinfer.planner.layout import Layout


def kept_adapter_bytes(layout: "Layout") -> int:
    """The host keeps a copy of what each spare slot holds, and of the adapter that is about to replace one."""
    if (slots := layout.model.adapters) is None or not slots.spare:
        return 0
    return (len(slots.spare) + 1) * FLOAT32_BYTES * slots.spare_rank * sum(map(sum, slots.targets.values()))


def check_adapters(layout: "Layout") -> None:
    slots = layout.model.adapters
    if slots and slots.spare and (layout.problem.options.nnodes > 1 or (layout.usage.fits and layout.usage.disk_bytes)):
        raise UsageError(
            "Adapters cannot be changed while weights are on disk, or on several hosts. Name them with --lora-modules."
        )


def adapter_notes(layout: "Layout") -> Iterator[str]:
    if (slots := layout.model.adapters) is None:
        return
    options, tensors = layout.problem.options, layout.model.checkpoint.tensors.values()
    size = format_bytes(sum(each.encoding.nbytes(*each.shape) for each in tensors if each.role == "adapter"))
    if slots.spare:
        yield (
            f"{size} of the weights are room for {len(slots.spare)} adapters (--max-loras) of rank {slots.spare_rank} "
            "(--max-lora-rank), which Python's lora_request fills. A server's are named with --lora-modules."
        )
        return
    names = {slot: name for name, slot in slots.names.items()}
    listed = (f"{names.get(slot, each.name)} (rank {each.rank})" for slot, each in sorted(slots.held.items()))
    at_once = " All are held at once, whatever --max-loras says." * bool(options.max_loras)
    yield f"{size} of the weights are adapters: {', '.join(listed)}.{at_once}"
