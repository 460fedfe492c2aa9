"""A layer that runs several times has its weights once, wherever they are, and states of its own for each pass."""

from collections import Counter
from contextlib import closing

import pytest

from jaxinfer.models.stored_weights import weights_of
from jaxinfer.planner.api import plan_with
from jaxinfer.runtime.devices import Devices
from jaxinfer.runtime.jax_setup import configure_jax, start_devices
from jaxinfer.runtime.ledger import Ledger
from jaxinfer.runtime.stages import cut_into_stages
from jaxinfer.runtime.state import StateStore
from jaxinfer.runtime.weights.reader import reading_weights
from jaxinfer.runtime.weights.store import WeightStore
from tests.marks import slow_but
from tests.models.test_architectures import with_config
from tests.runtime.test_allocations import AT_REST, live_bytes, planned_bytes  # noqa: F401
from tests.scoring import ARCHITECTURES, TOKENS, assert_matches_transformers, expected, options_for

NAME = "inkling2_loop"
"""Layers 2 to 5 of its 7 run three times."""
PLACES = {
    "one device": {"device_memory": "1GiB"},
    "two shards": {"device_memory": "1GiB", "tensor_parallel_size": 2},
    "a pipeline": {"device_memory": "1GiB", "pipeline_parallel_size": 2},
    "the host": {"tier": "host"},
    "the disk": {"tier": "disk"},
}


def total(layout, purpose):
    return sum(each.nbytes for each in layout.allocations if each.purpose == purpose)


@pytest.mark.parametrize("place", PLACES)
def test_more_passes_take_more_state_and_no_more_weights(tmp_path, place):
    def layout(passes):
        loop = {"core_start": 1, "core_end": 2, "num_passes": passes, "gate_rank": 8}
        return plan_with(
            with_config(tmp_path, "inkling2_loop_text", loop_config=loop), options_for(**PLACES[place])
        ).layout

    two, five = layout(2), layout(5)
    assert total(two, "weights") == total(five, "weights")
    assert Counter(state.window for state in five.model.states if not state.pool.per_sequence) == {None: 1, 20: 5}


@pytest.mark.parametrize("place", slow_but(PLACES, "a pipeline", "the disk"))
def test_the_live_arrays_and_the_files_are_the_plans_allocations(tmp_path, monkeypatch, live_bytes, place):  # noqa: F811
    monkeypatch.setattr("jaxinfer.runtime.weights.store.cache_folder", lambda: tmp_path)
    options = options_for(**PLACES[place])
    layout = plan_with(ARCHITECTURES / NAME, options).layout
    configure_jax(layout)
    devices = Devices.on(start_devices(layout), layout)
    ledger, stages = Ledger(layout, devices.groups), cut_into_stages(layout, layout.model.build(TOKENS).parts)
    with closing(WeightStore(layout, devices, ledger)) as weights, closing(StateStore(layout, devices.groups, ledger)):
        with reading_weights(layout.model, devices.groups[0], options) as reader:
            weights.load(stages, reader, {})
        live, on_devices = live_bytes(), planned_bytes(layout, AT_REST)
        assert {device: live[device] for device in on_devices} == on_devices
        assert live.total() - on_devices.total() == layout.usage.host.weights_bytes
    files = list(tmp_path.glob("weights/*"))
    assert sum(file.stat().st_size for file in files) == layout.usage.disk_bytes
    assert len(files) in ((7 * 3, 7 * 3 + 1) if place == "the disk" else (0,))


def test_a_pipeline_may_part_a_loop_and_then_goes_round():
    layout = plan_with(ARCHITECTURES / NAME, options_for(**PLACES["a pipeline"])).layout
    homes = {
        (weight, at.group)
        for part, at in zip(layout.model.decoder.parts, layout.placements, strict=True)
        for weight in weights_of(part)
    }
    assert len(homes) == len(set(weights_of(layout.model.decoder)))
    groups = "".join(str(placement.group) for placement in layout.placements)
    assert (groups.count("01"), groups.count("10")) == (3, 2)


@pytest.mark.slow
def test_decodes_as_one_program_match(tmp_path):
    case, options = expected("inkling2_loop_text"), {"enforce_eager": False, "step_tokens": 8}
    variant = case["variants"]["four-passes"]
    model = with_config(tmp_path, "inkling2_loop_text", **variant["config"])
    assert plan_with(model, options_for(**options)).layout.whole_step_buckets
    assert_matches_transformers(model, case | variant, decoded=3, **options)
