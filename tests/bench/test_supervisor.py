import time
from pathlib import Path

import pytest

from jaxinfer.bench.visit.parts import PARTS, Part, Setting
from jaxinfer.bench.visit.supervisor import PartRecord, PartRun, allowances


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))

    def run(*behaviours, seconds=120, hang_seconds=60, **settings):
        part = Part("part", "tests.bench.stand_in:steps", 1, hang_seconds, behaviours, **settings)
        record = PartRecord(part.name, seconds)
        PartRun(part, Setting(True, tmp_path), record, lambda _: None).run()
        record.steps.sort(key=lambda step: step["name"])
        return record, [step["status"] for step in record.steps]

    return run


@pytest.mark.parametrize(
    ("behaviour", "text", "processes"),
    [
        ("is_wrong", "it differs", 1),
        ("raises", "RuntimeError: INTERNAL: no such kernel", 1),
        ("crashes", "was killed", 2),
        ("kills_the_context", "illegal address, and the device no longer works", 2),
        ("hangs", "hung for 2 s", 2),
    ],
)
def test_the_steps_after_a_failure_still_run(run, behaviour, text, processes):
    record, statuses = run("passes", behaviour, "passes", hang_seconds=2 if behaviour == "hangs" else 60)
    assert statuses == ["passed", "failed", "passed"]
    assert text in record.steps[1]["text"]
    assert len(record.logs) == processes


def test_a_crash_is_not_blamed_on_the_steps_that_ran_beside_it(run):
    assert run("lingers", "lingers", "crashes", "lingers", threads=4)[1] == ["passed", "passed", "failed", "passed"]


def test_a_chain_outlives_a_wrong_result_but_not_an_error(run):
    assert run("is_wrong", "passes", "raises", "passes", is_chain=True)[1] == ["failed", "passed", "failed", "skipped"]


def test_a_model_that_does_not_fit_is_skipped(run):
    assert run("is_too_large", "passes", is_chain=True)[1] == ["skipped", "skipped"]


def test_a_part_that_cannot_start_fails_once(run):
    record, statuses = run()
    assert (statuses, record.steps[0]["text"]) == (["failed"], "JAX cannot start CUDA.")


def test_a_part_ends_with_its_time_and_keeps_what_it_has_found(run):
    record, statuses = run("warns", "hangs", "passes", seconds=4)
    assert statuses == ["passed", "unfinished", "skipped"]
    assert record.warnings == ["The reference takes its place."]


@pytest.mark.parametrize("used_share", [1, 0.5])
def test_the_parts_share_the_time_and_pass_on_what_they_leave(monkeypatch, used_share):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    for _, seconds in allowances(PARTS, 480):
        ends_at, now = now + seconds, now + used_share * seconds
    assert ends_at == pytest.approx(480)
