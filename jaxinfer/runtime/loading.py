"""Carries out a layout: starts JAX, checks the plan against the compiler, and hands the loaded parts to a runner."""

import hashlib
import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from jaxinfer import __version__
from jaxinfer.errors import UsageError
from jaxinfer.hardware.host import cache_folder
from jaxinfer.options import EngineOptions
from jaxinfer.planner.layout import Layout
from jaxinfer.planner.sizing import with_compiled_workspace
from jaxinfer.runtime import host_memory
from jaxinfer.runtime.devices import DeviceGroup, Devices
from jaxinfer.runtime.jax_setup import configure_jax, start_devices
from jaxinfer.runtime.ledger import Ledger
from jaxinfer.runtime.multihost.cluster import Cluster
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.prompt_files import FORMAT_VERSION, PromptFiles
from jaxinfer.runtime.runner import Runner
from jaxinfer.runtime.state import StateStore
from jaxinfer.runtime.tower import TowerRunner
from jaxinfer.runtime.weights.expert_cache import ExpertCache
from jaxinfer.runtime.weights.reader import fetch_checkpoint, reading_weights
from jaxinfer.runtime.weights.store import Loaded, WeightStore

logger = logging.getLogger(__name__)


def load(
    layout: Layout, options: EngineOptions, *, sampleable_tokens: int | None = None, warm_up: bool = False
) -> list[Runner]:
    """The model's runner, and then its draft's. Without `warm_up`, most programs are compiled at their first use."""
    if layout.draft and options.nnodes > 1:
        raise UsageError('A draft model or an MTP head runs on one host only. With --nnodes, use {"method": "ngram"}.')
    configure_jax(layout, options.nnodes)
    cluster = Cluster(layout, options) if options.nnodes > 1 else None
    layout = cluster.layout if cluster else layout
    devices = Devices.on(start_devices(layout, options.nnodes), layout).checked(explicit=options.kernels == "pallas")
    for each in layout.with_draft:  # A download is long, so it waits until the devices are known to work.
        fetch_checkpoint(each.model)
    if layout.tower:
        fetch_checkpoint(layout.tower)

    programs = [Programs(each, devices, sampleable_tokens) for each in layout.with_draft]
    if layout.device_budget_bytes:
        # Another host's page numbers are given out by rank 0.
        confirmed = with_compiled_workspace(layout, compiled_workspace_bytes(programs), may_shrink=not cluster)
        if (confirmed.pool_tokens, confirmed.device_experts) != (layout.pool_tokens, layout.device_experts):
            message = "The compiled step needs more workspace than was planned, so the KV cache holds %d tokens%s."
            has_fewer_experts = confirmed.device_experts != layout.device_experts
            logger.warning(message, confirmed.pool_tokens, ", and the expert cache is smaller" * has_fewer_experts)
            programs = [Programs(each, devices, sampleable_tokens) for each in confirmed.with_draft]
        programs[0].layout = layout = confirmed
        for own in programs:
            own.room_bytes = min(each.workspace_bytes + each.spare_bytes for each in layout.usage.groups[0])

    ledger, runners = Ledger(layout, devices.groups), []
    loaded: Loaded = {}
    with ExitStack() as unless_loaded:
        for own in programs:
            loaded = loaded if own.layout.is_mtp else {}
            runners.append(_runner(own, ledger, cluster, options, loaded, compile_all=warm_up))
            unless_loaded.callback(runners[-1].close)
            host_memory.limit_malloc_retention(layout.workspace_bytes)
            if warm_up:
                runners[-1].warm_up()
        unless_loaded.pop_all()
    return runners


def follow(layout: Layout, options: EngineOptions) -> None:
    """The whole life of a host whose rank is above 0: it runs its share of rank 0's steps, until rank 0 stops."""
    with closing(load(layout, options, warm_up=True)[0]) as runner:
        assert runner.cluster is not None
        logger.info("Rank %d is ready.", options.node_rank)
        for step in runner.cluster.steps():
            runner.submit(step).result()


def open_prompt_files(runners: Sequence[Runner], size_bytes: int) -> PromptFiles:
    """An MTP head's pages share the files of the model's. A draft model has no swap space, and so is left out."""
    layout = runners[0].layout
    buffers = [[array for each in runners for array in each.states.swap_arrays(pool)] for pool in layout.model.pools]
    # Where weights lie and how steps are cut change only rounding, as the other sequences in a batch do.
    contents = (
        (FORMAT_VERSION, __version__, sys.byteorder),
        layout.model.checkpoint.fingerprint,
        layout.tower and layout.tower.source.fingerprint,
        runners[0].programs.batch_format.ropes,
        (layout.activation_type, layout.cache_type, layout.exact),
        (layout.platform, layout.kernels, layout.problem.capability, layout.tensor_parallel_size),
        layout.model.pools,
        [[(array.shape[1:], array.dtype.name) for array in arrays] for arrays in buffers],
    )
    identity = hashlib.sha256(repr(contents).encode()).hexdigest()[:32]
    return PromptFiles(cache_folder() / "prompts", size_bytes, identity, buffers)


def compiled_workspace_bytes(programs: Sequence[Programs]) -> list[int]:
    """For each group of devices, the most that a model's program, or its sampler, needs on one of them."""

    def on_group(own: Programs, group: DeviceGroup) -> int:
        rows = own.layout.logit_buckets[-1]
        sampler_bytes = own.sampler.workspace_bytes(rows, group.tracing_device) if group is own.head_group else 0
        return max(own.workspace_bytes(group), sampler_bytes)

    return [max(on_group(own, group) for own in programs) for group in programs[0].devices.groups]


def _runner(
    programs: Programs,
    ledger: Ledger,
    cluster: Cluster | None,
    options: EngineOptions,
    loaded: Loaded,
    *,
    compile_all: bool,
) -> Runner:
    layout, devices = programs.layout, programs.devices
    with ExitStack() as opened:
        opened.enter_context(_compiling_meanwhile(programs, bucket_count=None if compile_all else 1))
        weights = opened.enter_context(closing(WeightStore(layout, devices, ledger)))
        with reading_weights(layout.model, devices.groups[0], options) as reader:
            layers, experts = programs.cached_layers, None
            on_disk = [layer.stages["disk"] for layer in layers if layer.slots.disk]
            weights.load([*programs.stages, *on_disk], reader, loaded)
            if layers:
                experts = opened.enter_context(closing(ExpertCache(layout, layers, devices, weights, ledger)))
                experts.load(reader)
        states = opened.enter_context(closing(StateStore(layout, devices.groups, ledger)))
        tower = opened.enter_context(closing(TowerRunner(layout, devices, ledger))) if layout.tower else None
        if tower:
            tower.load(options)
        if cluster:
            cluster.wait_until_all_loaded()
            opened.callback(cluster.close)
        return Runner(programs, weights, experts, states, ledger, cluster, opened.pop_all(), tower)


@contextmanager
def _compiling_meanwhile(programs: Programs, bucket_count: int | None) -> Iterator[None]:
    """Compiles the programs of the smallest buckets, or of all, on a thread of its own."""
    layout, is_closed = programs.layout, threading.Event()

    def run() -> None:
        with suppress(Exception):  # The step that needs the program meets the same error, and reports it.
            for _ in programs.compile_each(layout.token_buckets[:bucket_count], layout.logit_buckets[:bucket_count]):
                if is_closed.is_set() or not threading.main_thread().is_alive():
                    return

    thread = threading.Thread(target=run, name="jaxinfer-compile")
    thread.start()
    try:
        yield
    finally:
        is_closed.set()
        thread.join()
