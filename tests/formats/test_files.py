"""A read gives the bytes that a file had when it was listed, or an error."""

import os

import numpy as np
import pytest

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.files import KeptFiles, ModelFile

OLD, NEW = b"a" * 40960, b"b" * 40960


def rewrite_keeping_times(path, content=NEW):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The clock may be coarse.
        path.write_bytes(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(path, content=NEW):
    (other := path.with_name("other")).write_bytes(content)
    os.utime(other, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
    other.replace(path)


def move(path):
    path.rename(path.with_name("moved"))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "weights").write_bytes(OLD)
    return ModelFile.at("weights", tmp_path / "weights")


@pytest.fixture
def read_kept(file):
    kept = KeptFiles()

    def read():
        with kept.reading():
            return file.read(0, file.size)

    assert read() == OLD
    yield read
    kept.close()


@pytest.mark.parametrize("change", [rewrite_keeping_times, rename_over, move, os.unlink])
def test_a_file_that_changed_since_it_was_listed_is_an_error(file, change):
    change(file.path)
    with pytest.raises(CheckpointError, match="while it was in use"):
        file.read(0, 10)
    with pytest.raises(CheckpointError, match="while it was in use"):
        file.read_strided_into(0, 4096, np.empty((10, 4), np.uint8))


def test_new_rights_and_links_are_not_a_change(file):
    file.path.chmod(0o400)
    assert file.read(0, file.size) == OLD
    os.link(file.path, file.path.with_name("backup"))
    assert file.read(0, file.size) == OLD


@pytest.mark.parametrize("change", [rename_over, move, os.unlink])
def test_a_kept_file_outlives_its_name(file, read_kept, change):
    change(file.path)
    assert read_kept() == OLD


def test_a_kept_file_may_be_moved_away_and_back_but_not_rewritten(file, read_kept):
    move(file.path)
    assert read_kept() == OLD
    file.path.with_name("moved").rename(file.path)
    assert read_kept() == OLD
    rewrite_keeping_times(file.path)
    with pytest.raises(CheckpointError, match="replaced or modified"):
        read_kept()


@pytest.mark.parametrize("left_bytes", [0, 8192])
def test_a_file_that_is_cut_while_it_is_mapped_is_an_error_and_no_crash(file, left_bytes, monkeypatch):
    pwritev = os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *arguments: os.truncate(file.path, left_bytes) or pwritev(*arguments))
    with pytest.raises(CheckpointError, match="cut short"):
        file.read_strided_into(0, 4096, np.empty((10, 4), np.uint8))


def test_strided_rows_are_read_however_many_a_window_holds(tmp_path):
    table = np.arange(3000 * 7, dtype=np.uint32).reshape(3000, 7)
    table.tofile(tmp_path / "table")
    columns = np.empty((3000, 2), np.uint32)
    ModelFile.at("table", tmp_path / "table").read_strided_into(3 * 4, 7 * 4, columns)
    np.testing.assert_array_equal(columns, table[:, 3:5])
