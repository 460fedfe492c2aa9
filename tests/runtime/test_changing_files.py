"""Checkpoints and packed weights that change or break: the model that was loaded, or a clear error."""

import json
import os
import shutil

import numpy as np
import pytest

from jaxinfer.cli.main import main
from jaxinfer.errors import CheckpointError
from jaxinfer.planner.api import plan_with
from jaxinfer.runtime.loading import load
from jaxinfer.runtime.weights import packed_folder, store
from tests.formats.test_files import rename_over, rewrite_keeping_times
from tests.scoring import ARCHITECTURES, expected, options_for, running, score
from tests.tiny import write_tiny_model

CHECKPOINTS = ARCHITECTURES.parent / "checkpoints"
CASE = expected("qwen3_moe")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "weights"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(ARCHITECTURES / "qwen3_moe", tmp_path / "model")


@pytest.fixture(
    params=["safetensors", *(pytest.param(name, marks=slow) for name in ("gguf-mixtral-iq3_xs-split5", "converted"))]
)
def any_format(request, model):
    """The folder, and some token ids."""
    folder = model.with_name(request.param)
    if request.param == "safetensors":
        return model, CASE["ids"]
    if request.param == "converted":
        assert main(["convert", str(model), str(folder), "-q", "int8"]) == 0
        return folder, CASE["ids"]
    shutil.copytree(CHECKPOINTS / request.param, folder)
    return folder, json.loads((folder / "expected.json").read_text())["ids"][:40]


def change_each(folder, change):
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        change(path, path.read_bytes()[::-1])


def assert_right(runner):
    np.testing.assert_allclose(score(runner, CASE["ids"], decoded=3), CASE["logprobs"], rtol=0, atol=0.01)


def zero_the_middle(path):
    content = bytearray(path.read_bytes())
    content[100 : len(content) // 2] = bytes(len(content) // 2 - 100)
    rewrite_keeping_times(path, content)


def start_and_stop(model):
    with running(model, tier="disk"):
        pass


def test_a_model_on_disk_outlives_its_checkpoint_being_renamed_over_moved_and_deleted(any_format, cache):
    folder, ids = any_format
    with running(folder, tier="disk") as runner:
        assert runner.programs.stages[0].reads_checkpoint
        before = score(runner, ids)
        change_each(folder, rename_over)
        np.testing.assert_array_equal(score(runner, ids), before)
        shutil.rmtree(folder.rename(folder.with_name("moved")))
        shutil.rmtree(cache)
        np.testing.assert_array_equal(score(runner, ids), before)


@slow
def test_a_checkpoint_that_is_rewritten_in_place_under_a_model_on_disk_is_an_error(any_format):
    folder, ids = any_format
    with running(folder, tier="disk") as runner:
        change_each(folder, rewrite_keeping_times)
        with pytest.raises(CheckpointError, match="replaced or modified while it was in use"):
            score(runner, ids)


@pytest.mark.parametrize("change", [rename_over, pytest.param(rewrite_keeping_times, marks=slow)])
def test_a_checkpoint_that_changes_after_its_headers_were_read_does_not_load(any_format, change):
    folder, options = any_format[0], options_for(tier="disk")
    layout = plan_with(folder, options).layout
    change_each(folder, change)
    with pytest.raises(CheckpointError, match="replaced or modified while it was in use"):
        load(layout, options)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"device_memory": "1GiB", "tensor_parallel_size": 2}, marks=slow)], ids=str
)
def test_packed_files_that_are_damaged_before_or_during_a_run_are_packed_again(model, cache, options, caplog):
    with running(model, tier="disk", **options) as runner:
        contents = {path: path.read_bytes() for path in cache.iterdir()}
        # The first comes before any read, and the others after every span was found to be intact.
        for damage in (zero_the_middle, zero_the_middle, lambda path: os.truncate(path, 10)):
            for path in contents:
                damage(path)
            assert_right(runner)
            assert {path: path.read_bytes() for path in cache.iterdir()} == contents
    assert caplog.text.count("packed again") == 3 * len(contents)


@slow
@pytest.mark.parametrize("damage", [b"", b"odd", None], ids=str)
def test_damaged_checksums_only_cost_packing_again(model, cache, damage):
    start_and_stop(model)
    for path in cache.with_name("weights-index").iterdir():
        path.write_bytes(bytes(path.stat().st_size) if damage is None else damage)
    with running(model, tier="disk") as runner:
        assert_right(runner)


@slow
def test_a_damaged_expert_is_noticed_when_it_is_read_alone(tmp_path, cache, monkeypatch):
    model = write_tiny_model(tmp_path / "wide", "mixtral", num_local_experts=16, num_hidden_layers=1)
    with running(model, tier="disk") as runner:
        before = score(runner, [5, 6])
    largest = max(cache.iterdir(), key=os.path.getsize)
    with running(model, tier="disk") as runner:
        [file] = [file for file in runner.weights._files.values() if file.path == largest]
        monkeypatch.setattr(file, "read_all", None)
        content = np.fromfile(largest, np.uint8)
        content[file._starts[file._experts >= 0] + 3] ^= 0x40
        content.tofile(largest)
        np.testing.assert_array_equal(score(runner, [5, 6]), before)


@slow
def test_a_replacement_of_the_same_size_and_time_is_packed_again(tmp_path):
    first, second = (write_tiny_model(tmp_path / str(seed), seed=seed) for seed in range(2))
    start_and_stop(first)
    rewrite_keeping_times(first / "model.safetensors", (second / "model.safetensors").read_bytes())
    with running(first, tier="disk") as replaced, running(second) as resident:
        np.testing.assert_allclose(score(replaced, range(5, 20)), score(resident, range(5, 20)), atol=1e-4)


def test_the_old_copy_goes_when_its_checkpoint_is_touched_or_gone_and_other_files_stay(model, cache, monkeypatch):
    monkeypatch.setattr("jaxinfer.runtime.programs.Programs.compile_each", lambda *_: ())
    start_and_stop(other := shutil.copytree(model, model.with_name("other")))
    others = set(cache.iterdir())
    start_and_stop(model)
    old = set(cache.iterdir()) - others
    for name in ("notes.txt", "a" * 64, f"{min(others).name}.partial"):
        (cache / name).touch()

    os.utime(model / "model.safetensors", (1, 1))
    start_and_stop(model)
    new = set(cache.iterdir()) - others - {cache / "notes.txt"}
    assert len(new) == len(old) and not new & old and others < set(cache.iterdir())

    shutil.rmtree(other)
    with running(model):  # Even a load that leaves nothing on disk.
        assert set(cache.iterdir()) == new | {cache / "notes.txt"}
    assert len(list(cache.with_name("weights-index").iterdir())) == len(new) + 1


@slow
def test_another_models_files_make_room_on_a_full_disk(model, cache, monkeypatch):
    start_and_stop(shutil.copytree(model, model.with_name("other")))
    others = set(cache.iterdir())
    disk_bytes = sum(map(os.path.getsize, others))
    monkeypatch.setattr(
        packed_folder, "free_disk_bytes", lambda _: disk_bytes - sum(map(os.path.getsize, cache.iterdir()))
    )
    start_and_stop(model)
    assert not others & set(cache.iterdir())
