import json
from pathlib import Path

import pytest

from jaxinfer.bench.visit.parts import PARTS, Part
from jaxinfer.cli import check_gpu
from jaxinfer.cli.main import main


@pytest.fixture
def visit(tmp_path, monkeypatch, capsys):
    """Rehearses, and gives the exit status, what was printed and what was saved."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))  # The stand-in parts are imported from there.

    def run(*flags, parts=PARTS):
        monkeypatch.setattr(check_gpu, "PARTS", parts)
        status = main(["check-gpu", "--rehearse", "--minutes", "30", "--json", str(tmp_path / "visit.json"), *flags])
        return status, capsys.readouterr().out, json.loads((tmp_path / "visit.json").read_text())

    return run


def stand_in(name, *behaviours, **settings):
    return Part(name, "tests.bench.stand_in:steps", 1, hang_seconds=60, arguments=behaviours, **settings)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "check-gpu needs a GPU"),
        (["--rehearse", "--json", "/no/such/folder/visit.json"], "--json cannot write"),
        (["--only", "kernels,sparse"], "dense-offloaded"),
        (["--minutes", "0"], "--minutes takes"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_part_runs(capsys, flags, message):
    assert main(["check-gpu", *flags]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out


def test_a_failure_is_named_and_saved_and_the_visit_goes_on(visit):
    status, printed, saved = visit(parts=[stand_in("first", "crashes"), stand_in("second", "passes")])
    assert (status, saved["passed"]) == (1, False)
    assert "FAILED 0 crashes: Its process was killed" in printed
    assert "FAILED: first." in printed
    assert "last words" in saved["parts"][0]["logs"][0]
    assert saved["parts"][1]["steps"][0]["figures"] == {"error": None}


def test_a_failure_in_a_survey_is_no_failure_of_the_visit(visit):
    status, printed, _ = visit(parts=[stand_in("survey", "raises", is_survey=True)])
    assert status == 0
    assert "unusable 0 raises" in printed


def test_what_has_no_time_is_skipped_with_the_flag_that_runs_it(visit, monkeypatch):
    monkeypatch.setattr(check_gpu, "_SHARE_FOR_PARTS", 0)
    status, printed, saved = visit("--only", "hybrid,tiles")
    assert (status, saved["out_of_time"]) == (0, ["hybrid", "tiles"])
    assert "--only hybrid,tiles" in printed


def statuses(saved):
    return {step["status"] for part in saved["parts"] for step in part["steps"]}


@pytest.mark.slow
def test_a_rehearsal_tests_the_kernels(visit):
    status, _, saved = visit("--only", "kernels")
    assert (status, statuses(saved)) == (0, {"passed"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        *((f"{model},{model}-offloaded", "against resident weights: log") for model in ("dense", "experts", "hybrid")),
        ("llama-3-8b", "% of memory bandwidth"),
        ("timings", "expert_matmul int4"),
        ("tiles", "times the listed tile's speed"),
    ],
)
def test_a_rehearsal_takes_every_step(visit, parts, expected):
    status, printed, saved = visit("--only", parts)
    assert (status, statuses(saved)) == (0, {"passed"})
    assert expected in printed
