"""Tries a collective before any weight loads, since devices that cannot reach each other hang rather than fail.

Run as a module, with a platform and its devices' indexes, it is the trial itself.
"""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxinfer.errors import EngineError, UsageError
from jaxinfer.runtime.backend import start_cuda
from jaxinfer.units import MIB

TIMEOUT_SECONDS = 90
NO_PEER_TO_PEER = "NCCL_P2P_DISABLE"
# Between GPUs that NVLink joins, XLA's own kernels do small all-reduces in NCCL's place: up to 4 MiB, and up to 32 MiB
# in later versions.
EXCHANGED_BYTES = {"cpu": (MIB,), "gpu": (MIB, 8 * MIB, 40 * MIB)}
_NO_BACKEND_STATUS = 78
_CAUSES = (
    "The usual causes are PCIe ACS or an IOMMU between the cards, a small /dev/shm in a container, or a firewall "
    "between hosts. NCCL_DEBUG=INFO shows where it stops."
)

logger = logging.getLogger(__name__)


def choose_transport(platform: str, indexes: Sequence[int], trial: Sequence[str] = ("-P", "-m", __name__)) -> None:
    """Turns peer-to-peer off if it fails. NCCL reads its settings once per process, so each trial has its own."""

    def failure(**settings: str) -> str | None:
        environment = os.environ | settings | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        command = [sys.executable, *trial, platform, ",".join(map(str, indexes))]
        try:
            ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return f"stalled for {TIMEOUT_SECONDS} s"
        last_line = ended.stderr.strip().rpartition("\n")[2]
        if ended.returncode == _NO_BACKEND_STATUS:
            raise UsageError(last_line)
        return f"failed ({last_line[:300]})" if ended.returncode else None

    if (problem := failure()) is None:
        return
    if os.environ.get(NO_PEER_TO_PEER) != "1":
        logger.warning("A trial exchange between the GPUs %s. Trying again without peer-to-peer.", problem)
        if (problem := failure(**{NO_PEER_TO_PEER: "1"})) is None:
            logger.warning("That works. Set %s=1 to skip the wait next time.", NO_PEER_TO_PEER)
            os.environ[NO_PEER_TO_PEER] = "1"
            return
    raise EngineError(f"A trial exchange between the GPUs {problem}, with peer-to-peer off. {_CAUSES}")


def check_in_time(exchange: Callable[[], None]) -> None:
    """A stalled collective cannot be interrupted, so it runs on a thread that can be left behind."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            exchange()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="jaxinfer-probe", daemon=True).start()
    try:
        outcome.result(TIMEOUT_SECONDS)
    except TimeoutError:
        raise EngineError(f"A trial exchange between the devices stalled for {TIMEOUT_SECONDS} s. {_CAUSES}") from None
    except jax.errors.JaxRuntimeError as error:
        raise EngineError(f"A trial exchange between the devices failed: {error}. {_CAUSES}") from error


def exchange_among(devices: Sequence[jax.Device]) -> None:
    for size_bytes in EXCHANGED_BYTES[devices[0].platform]:
        _exchange(devices, size_bytes)


def _exchange(devices: Sequence[jax.Device], size_bytes: int) -> None:
    mesh = Mesh(np.array(devices), ("all",))
    ones = np.broadcast_to(np.ones(size_bytes // 4, np.float32), (len(devices), size_bytes // 4))
    divided = jax.make_array_from_callback(ones.shape, NamedSharding(mesh, P("all")), ones.__getitem__)
    add_up = jax.shard_map(lambda x: jax.lax.psum(x, "all"), mesh=mesh, in_specs=P("all"), out_specs=P())
    results = [jax.jit(add_up)(divided).addressable_data(0)]
    if os.environ.get(NO_PEER_TO_PEER) != "1":
        results += [jax.device_put(results[0], device) for device in mesh.local_devices]
    if any((np.asarray(result) != len(devices)).any() for result in results):
        raise EngineError(f"A trial exchange between the devices gave wrong numbers. Try {NO_PEER_TO_PEER}=1.")


if __name__ == "__main__":
    _, chosen_platform, chosen_indexes = sys.argv
    jax.config.update("jax_cuda_visible_devices", chosen_indexes)
    try:
        if chosen_platform == "cuda":
            start_cuda()
    except UsageError as refusal:
        print(refusal, file=sys.stderr, flush=True)
        os._exit(_NO_BACKEND_STATUS)
    exchange_among(jax.devices(chosen_platform)[: len(chosen_indexes.split(","))])
