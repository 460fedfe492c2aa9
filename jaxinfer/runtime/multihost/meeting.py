"""How hosts find each other and agree on a model, a layout and where JAX's coordinator is."""

import hashlib
import json
import logging
import socket
import time
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxinfer import __version__
from jaxinfer.errors import EngineError, UsageError
from jaxinfer.models.stored_weights import weights_of
from jaxinfer.models.weights import Matrix
from jaxinfer.options import EngineOptions
from jaxinfer.planner.layout import Layout
from jaxinfer.runtime.multihost.link import Link

MEETING_SECONDS = 600
_GREETING_SECONDS = 10
_SHARED_OPTIONS = (
    "nnodes",
    "quantization",
    "load_format",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enforce_eager",
)
_SIZES = ("max_model_len", "pool_tokens", "max_num_seqs", "snapshots", "token_buckets", "logit_buckets")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Agreement:
    links: dict[int, Link]
    """By the other end's rank."""
    layout: Layout
    coordinator_port: int


def meet(layout: Layout, options: EngineOptions) -> Agreement:
    sizes = {name: getattr(layout, name) for name in _SIZES}
    greeting = {"rank": options.node_rank, "terms": _terms(layout, options), "layout": sizes}
    return (_join if options.node_rank else _convene)(json.loads(json.dumps(greeting)), layout, options)


def _terms(layout: Layout, options: EngineOptions) -> dict[str, Any]:
    """What must be the same on every host, by the name that a user knows it by."""
    tensors = layout.model.checkpoint.tensors
    shapes = sorted((name, tensor.shape, repr(tensor.encoding)) for name, tensor in tensors.items())
    config = json.dumps(layout.model.checkpoint.config, sort_keys=True, default=str)
    matrices = [weight for weight in weights_of(layout.model.decoder.blocks) if isinstance(weight, Matrix)]
    last_rows = tensors[matrices[-1].sources[0]].read_rows(0, 1)
    return {
        "jaxinfer's version": __version__,
        "JAX's version": jax.__version__,
        **{"--" + name.replace("_", "-"): getattr(options, name) for name in _SHARED_OPTIONS},
        "--dtype": [options.dtype, layout.activation_type],
        "--kv-cache-dtype": layout.cache_type,
        "--tensor-parallel-size": layout.tensor_parallel_size,
        "--device": layout.platform,
        "--kernels": layout.kernels,
        "the model's config": _digest(config.encode()),
        "the model's weights": _digest(repr(shapes).encode() + last_rows.arrays["codes"].tobytes()),
    }


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _convene(own: dict[str, Any], layout: Layout, options: EngineOptions) -> Agreement:
    links: dict[int, Link] = {}
    offers = [own["layout"]]
    deadline = time.monotonic() + MEETING_SECONDS
    with _listen(options.master_addr, options.master_port) as listener:
        logger.info(
            "Waiting for %d more host(s) on %s:%d.", options.nnodes - 1, options.master_addr, options.master_port
        )
        while len(links) < options.nnodes - 1:
            link, greeting = _next_greeting(listener, deadline, set(range(1, options.nnodes)) - links.keys())
            if refusal := _disagreement(own, greeting, taken_ranks={0, *links}):
                for each in (link, *links.values()):
                    each.send({"refusal": refusal})
                raise UsageError(refusal)
            links[greeting["rank"]] = link
            offers.append(greeting["layout"])

    sizes = min(
        offers, key=lambda each: (each["max_model_len"], each["pool_tokens"])
    )  # What the fullest host can hold.
    with _listen(options.master_addr, 0) as free:
        coordinator_port = free.getsockname()[1]
    for link in links.values():
        link.send({"layout": sizes, "coordinator_port": coordinator_port})
    return Agreement(links, _adopted(layout, sizes), coordinator_port)


def _listen(address: str, port: int) -> socket.socket:
    try:
        family, _, _, _, resolved = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(resolved, family=family)
    except OSError as error:
        raise UsageError(
            f"Rank 0 cannot listen on {address}:{port}: {error.strerror}. "
            "--master-addr must be this host's own address, and --master-port a free port."
        ) from error


def _next_greeting(listener: socket.socket, deadline: float, missing_ranks: set[int]) -> tuple[Link, dict[str, Any]]:
    while True:
        listener.settimeout(max(deadline - time.monotonic(), 0.001))
        try:
            link = Link(listener.accept()[0])
        except TimeoutError:
            raise EngineError(
                f"The hosts of rank {sorted(missing_ranks)} did not connect within {MEETING_SECONDS} s. "
                "Start them with the same --master-addr and --master-port, and check the firewall."
            ) from None
        try:
            greeting = link.receive(_GREETING_SECONDS)
            if isinstance(greeting, dict) and greeting.keys() == {"rank", "terms", "layout"}:
                return link, greeting
        except OSError:
            pass
        link.close()  # A port scan or a health check.


def _disagreement(own: dict[str, Any], other: dict[str, Any], taken_ranks: set[int]) -> str | None:
    for name, value in own["terms"].items():
        if (theirs := other["terms"].get(name)) != value:
            return (
                f"The hosts disagree on {name}: rank 0 has {value!r} and rank {other['rank']} has {theirs!r}. "
                "Start every host with the same model and options."
            )
    if other["rank"] in taken_ranks:
        return f"Two hosts were started with --node-rank {other['rank']}. Give each its own."
    return None


def _join(own: dict[str, Any], layout: Layout, options: EngineOptions) -> Agreement:
    place = f"{options.master_addr}:{options.master_port}"
    logger.info("Looking for rank 0 at %s.", place)
    deadline = time.monotonic() + MEETING_SECONDS
    while True:
        try:
            link = Link(socket.create_connection((options.master_addr, options.master_port), _GREETING_SECONDS))
            break
        except OSError as error:
            if isinstance(error, socket.gaierror) or time.monotonic() > deadline:
                raise EngineError(
                    f"Cannot reach rank 0 at {place}: {error}. Check --master-addr and the firewall."
                ) from None
            time.sleep(0.25)
    try:
        link.send(own)
        reply = link.receive(MEETING_SECONDS)
    except OSError as error:
        raise EngineError(f"Rank 0 at {place} did not answer: {error}. Its log says why.") from None
    if "refusal" in reply:
        raise UsageError(reply["refusal"])
    return Agreement({0: link}, _adopted(layout, reply["layout"]), reply["coordinator_port"])


def _adopted(layout: Layout, sizes: dict[str, Any]) -> Layout:
    chosen: dict[str, Any] = {name: tuple(size) if isinstance(size, list) else size for name, size in sizes.items()}
    return replace(layout, **chosen)
