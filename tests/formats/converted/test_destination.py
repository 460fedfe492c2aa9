import errno
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from jaxinfer.errors import DoesNotFitError, UsageError
from jaxinfer.formats.converted import is_converted, open_converted, write_converted
from tests.formats.converted.in_memory import checkpoint_of, stored_values

ROOT = Path(__file__).parents[3]


def model(value=1.0):
    return checkpoint_of({"norm": stored_values(np.full(4, value, np.float32))})


def model_that(action):
    return checkpoint_of({"norm": replace(model().tensors["norm"], read_values=action)})


def value_at(out):
    return open_converted(out).tensors["norm"].read_values()[0]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_converted_checkpoint_is_replaced_only_by_force(out):
    write_converted(model(1), out)
    with pytest.raises(UsageError, match="--force"):
        write_converted(model(2), out)
    assert value_at(out) == 1

    write_converted(model(2), out, force=True)
    assert value_at(out) == 2 and list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("kept", ["out", "out/notes.txt"])
def test_nothing_else_is_replaced_even_by_force(out, kept):
    (out.parent / kept).parent.mkdir(exist_ok=True)
    (out.parent / kept).write_text("mine")
    with pytest.raises(UsageError, match="not a converted checkpoint"):
        write_converted(model(), out, force=True)
    assert (out.parent / kept).read_text() == "mine"


def test_an_empty_folder_a_link_and_missing_parents_all_do(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    for name in ("empty", "link", "new/deep/out"):
        write_converted(model(), tmp_path / name)
        assert value_at(tmp_path / name) == 1
    assert (tmp_path / "link").is_symlink()


@pytest.mark.parametrize(
    ("source", "target"), [("out", "out"), ("out", "out/inner"), ("out/jaxinfer.json", "out"), ("link", "out")]
)
def test_the_input_is_never_touched(out, source, target):
    write_converted(model(1), out)
    (out.parent / "link").symlink_to(out)
    with pytest.raises(UsageError, match="overlaps the input"):
        write_converted(model(2), out.parent / target, force=True, inputs=[out.parent / source])
    assert value_at(out) == 1


def test_space_is_checked_before_anything_is_fetched(out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2048))
    with pytest.raises(DoesNotFitError, match="needs 12 KiB, and its disk has 2 KiB free"):
        write_converted(replace(model(), fetch=pytest.fail), out)
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    ("failure", "reported"),
    [(OSError(errno.ENOSPC, "No space left on device"), DoesNotFitError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_leaves_the_old_checkpoint_and_nothing_more(out, failure, reported):
    def fail():
        raise failure

    write_converted(model(1), out)
    with pytest.raises(reported):
        write_converted(model_that(fail), out, force=True)
    assert value_at(out) == 1 and list(out.parent.iterdir()) == [out]


def test_two_conversions_cannot_write_the_same_folder(out):
    def convert_meanwhile():
        with pytest.raises(UsageError, match="Another conversion"):
            write_converted(model(2), out)
        return np.ones(4)

    write_converted(model_that(convert_meanwhile), out)
    assert value_at(out) == 1


def test_files_that_appear_meanwhile_are_kept(out):
    def save_notes():
        out.mkdir()
        (out / "notes.txt").write_text("mine")
        return np.ones(4)

    with pytest.raises(UsageError, match="not a converted checkpoint"):
        write_converted(model_that(save_notes), out, force=True)
    assert (out / "notes.txt").read_text() == "mine"


def test_a_killed_conversion_leaves_nothing_that_loads_and_the_next_clears_it(out):
    script = (
        "import os, pathlib, sys; from tests.formats.converted.test_destination import *;"
        "write_converted(model_that(lambda: os.kill(os.getpid(), 9)), pathlib.Path(sys.argv[1]))"
    )
    assert subprocess.run([sys.executable, "-c", script, out], cwd=ROOT).returncode == -9
    remains = list(out.parent.rglob("*"))
    assert remains and not out.exists()
    assert not any(is_converted(path) or path.name == "_METADATA" for path in remains)

    write_converted(model(), out)
    assert list(out.parent.iterdir()) == [out]
