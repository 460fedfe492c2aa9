"""The prompt cache's folder: damage, its size, privacy, and writers that are killed or run out of room."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from jaxinfer.runtime import prompt_files
from jaxinfer.runtime.prompt_files import Entry, PromptFiles, Write

FILE_BYTES = 8192
LONG_AGO_NS = 10**18


class Process:
    def __init__(self, folder, entries=100, identity="aa"):
        self.folder = Path(folder)
        self.arrays = [np.zeros((2, 3, 1000), np.uint16), np.zeros((2, 100), np.float32)]
        self.files = PromptFiles(self.folder, entries * FILE_BYTES, identity, [self.arrays])

    def write(self, number, use=None):
        for array in self.arrays:
            array[0] = number + 1
        self.files.write([Write(entry(number), 0, LONG_AGO_NS + 1000 * (number if use is None else use))])

    def has(self, number):
        if not (self.files.holds(entry(number)) and self.files.read(entry(number), 1)):
            return False
        assert all((array[1] == number + 1).all() for array in self.arrays)
        return True

    def kept(self, count):
        return [number for number in range(count) if self.has(number)]


def entry(number):
    return Entry(0, bytes([number]) * 32)


def path_of(folder, number, identity="aa"):
    return folder / f"{identity}-0-{entry(number).key.hex()}"


def bytes_in(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.iterdir() if path.name not in ("bytes", "lock"))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache" / "prompts"


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


DAMAGE = {
    "a bit of its name": lambda data, folder: flipped(data, 5),
    "a bit of its arrays": lambda data, folder: flipped(data, 6100),
    "a bit of its checksum": lambda data, folder: flipped(data, -1),
    "zeroed": lambda data, folder: data[:100] + bytes(len(data) - 100),
    "cut short": lambda data, folder: data[:-1],
    "empty": lambda data, folder: b"",
    "longer": lambda data, folder: data + b"\0",
    "another entry's": lambda data, folder: path_of(folder, 0).read_bytes(),
    "another model's": lambda data, folder: path_of(folder, 1, "bb").read_bytes(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_or_foreign_file_is_a_miss_and_can_be_written_again(folder, damage):
    process = Process(folder)
    Process(folder, identity="bb").write(1)
    for number in range(3):
        process.write(number)
    path_of(folder, 1).write_bytes(damage(path_of(folder, 1).read_bytes(), folder))
    assert not process.files.read(entry(1), 1)
    assert (process.kept(3), process.files.damaged_files) == ([0, 2], 1)
    process.write(1)
    assert process.kept(3) == [0, 1, 2]


def test_a_pipe_in_an_entrys_place_does_not_hang_its_reader(folder):
    process = Process(folder)
    process.write(0)
    os.mkfifo(path_of(folder, 1))
    assert not process.files.holds(entry(1))
    assert not process.files.read(entry(1), 1)


def test_the_least_recently_used_goes_whichever_model_or_process_wrote_it(folder):
    one, other = Process(folder, 4), Process(folder, 4, "bb")
    for number in range(4):
        (one, other)[number % 2].write(number)
    assert one.files.touch(entry(0), LONG_AGO_NS + 10**6)
    other.write(4)
    other.write(5)
    assert (one.kept(6), other.kept(6)) == ([0], [3, 4, 5])


def test_the_end_of_a_prompt_that_is_too_long_does_not_evict_its_start(folder):
    process = Process(folder, 3)
    for number in range(6):
        process.write(number, use=-number)
    assert process.kept(6) == [0, 1, 2]


def test_writers_that_share_the_folder_keep_to_its_size_together(folder):
    def write_many(identity):
        process = Process(folder, 5, identity)
        for number in range(40):
            process.write(number)
        return len(process.kept(40)), process.files.is_writable

    with ThreadPoolExecutor(2) as threads:
        assert all(is_writable for _, is_writable in threads.map(write_many, ("aa", "bb")))
    assert bytes_in(folder) == 5 * FILE_BYTES


def test_a_smaller_size_shrinks_the_folder_and_leaves_other_files_alone(folder):
    for number in range(5):
        Process(folder).write(number)
    (folder / "notes.txt").touch()
    os.utime(path_of(folder, 4), ns=(time.time_ns() + 10**15,) * 2)
    smaller = Process(folder, 2)
    smaller.files.trim()
    assert smaller.kept(5) == [2, 3]
    assert (folder / "notes.txt").exists()


@pytest.mark.parametrize("upset", [shutil.rmtree, lambda folder: (folder / "bytes").write_text("junk")])
def test_writing_goes_on_within_the_size_after_the_folder_or_its_count_is_lost(folder, upset):
    process = Process(folder, 3)
    for number in range(8):
        process.write(number)
        if number == 3:
            upset(folder)
    assert process.kept(8) == [5, 6, 7]


def test_writing_goes_on_after_the_folder_is_deleted_in_mid_write(folder, monkeypatch):
    process = Process(folder)
    with monkeypatch.context() as patch:
        patch.setattr(prompt_files, "_checksum", lambda pieces: shutil.rmtree(folder) or b"")
        process.write(0)
    process.write(1)
    assert process.kept(2) == [1]


@pytest.mark.parametrize("was_there", [False, True])
def test_everything_is_private_whatever_the_umask(folder, was_there):
    earlier = os.umask(0)
    try:
        if was_there:
            folder.mkdir(parents=True)
        Process(folder).write(0)
    finally:
        os.umask(earlier)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no device that is always full")
def test_a_full_disk_stops_the_writing_with_one_line_and_not_the_reading(folder, monkeypatch, caplog):
    process, usual = Process(folder), prompt_files._open_private
    process.write(0)

    def open_on_a_full_disk(path, flags):
        return os.open("/dev/full", os.O_WRONLY) if Path(path).name == "partial" else usual(path, flags)

    monkeypatch.setattr(prompt_files, "_open_private", open_on_a_full_disk)
    for number in (1, 2):
        process.write(number)
    assert ["No space left on device" in record.message for record in caplog.records] == [True]
    assert process.kept(3) == [0]


def test_a_folder_that_cannot_be_made_stops_the_writing_with_one_line(tmp_path, caplog):
    (tmp_path / "file").touch()
    process = Process(tmp_path / "file" / "prompts")
    process.files.trim()
    process.write(0)
    assert (len(caplog.records), process.kept(1)) == (1, [])


def die_in_mid_write(folder):
    process = Process(folder)
    for number in range(3):
        process.write(number)

    def open_to_die(path, mode, **settings):
        with open(path, mode, **settings) as file:
            file.write(bytes(FILE_BYTES // 2))
        os.kill(os.getpid(), signal.SIGKILL)

    prompt_files.open = open_to_die
    process.write(3)


def test_a_writer_that_is_killed_loses_only_that_entry(folder):
    assert subprocess.run([sys.executable, __file__, folder], check=False).returncode == -signal.SIGKILL
    assert (folder / "partial").stat().st_size == FILE_BYTES // 2
    process = Process(folder)
    assert (process.kept(4), process.files.damaged_files) == ([0, 1, 2], 0)
    process.write(3)
    assert process.kept(4) == [0, 1, 2, 3]
    assert bytes_in(folder) == 4 * FILE_BYTES


if __name__ == "__main__":
    die_in_mid_write(sys.argv[1])
