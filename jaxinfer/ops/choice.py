"""Which back end a device gets, and why."""

from typing import NamedTuple

from jaxinfer.errors import UsageError
from jaxinfer.ops.contract import BackendName

OLDEST_PALLAS_CAPABILITY = (8, 0)


class BackendChoice(NamedTuple):
    name: BackendName
    reason: str

    def __str__(self) -> str:
        return f"{self.name} kernels: {self.reason}"


def choose_backend(
    requested: str, *, platform: str, capability: tuple[int, int] | None, native_available: bool
) -> BackendChoice:
    """`requested` is the value of `--kernels`. A back end that was asked for by name is given or refused."""
    if requested == "reference":
        return BackendChoice("reference", "asked for with --kernels")
    if platform == "cpu":
        return _for_cpu(requested, native_available)
    assert capability is not None
    return _for_gpu(requested, capability)


def _for_cpu(requested: str, native_available: bool) -> BackendChoice:
    if requested == "pallas":
        return BackendChoice("pallas", "asked for with --kernels; with no GPU they are interpreted, which is slow")
    if native_available:
        return BackendChoice("native", "the model runs on the CPU")
    remedy = "install a C++ compiler, then reinstall jaxinfer"
    if requested == "native":
        raise UsageError(f"--kernels native: this install has no native kernels. Drop the flag, or {remedy}.")
    return BackendChoice("reference", f"this install has no native kernels, which are several times faster; {remedy}")


def _for_gpu(requested: str, capability: tuple[int, int]) -> BackendChoice:
    if requested == "native":
        raise UsageError("--kernels native runs on the CPU, and the model is on a GPU. Drop it, or add --device cpu.")
    card = "the GPU has compute capability {}.{}".format(*capability)
    if capability >= OLDEST_PALLAS_CAPABILITY:
        return BackendChoice("pallas", card)
    too_old = f"{card}, and Pallas needs 8.0 (Ampere) or later"
    if requested == "pallas":
        raise UsageError(f"--kernels pallas: {too_old}. Use --kernels reference, or drop the flag.")
    return BackendChoice("reference", too_old)
