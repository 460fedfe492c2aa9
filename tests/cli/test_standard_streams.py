"""Commands that are started with a standard stream closed, full, or without a reader."""

import json
import os
import subprocess
import sys

import pytest

from jaxinfer.cli.main import main
from tests.cli.test_commands import GREEDY
from tests.tiny import write_tiny_model

slow = pytest.mark.slow
needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="There is no /dev/full")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("model")))


def run(redirection, *arguments):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "jaxinfer", *arguments]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=120)


@pytest.mark.parametrize(
    ("stream", "command"),
    [
        *(("stdout", each) for each in ("--help", "generate M -p x", "plan M", "chat M", "bench M", "check-gpu")),
        *(("stdin", each) for each in ("generate M -p -", "generate M --input -", "bench M --text -", "chat M")),
    ],
)
def test_a_closed_stream_that_is_needed_is_refused_before_the_model_is_opened(stream, command, capsys, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(sys, stream, None)  # As Python leaves it.
        assert main(command.split()) == 2
    assert capsys.readouterr().err.startswith(f"error: Standard {stream[3:]}put is closed")


@needs_full_device
def test_a_full_stdout_is_one_message():
    result = run(">/dev/full", "--version")
    assert (result.returncode, result.stderr.count("\n")) == (3, 1)
    assert "Cannot write the output: No space left" in result.stderr


@pytest.mark.parametrize("redirection", ["2>&-", pytest.param("2>/dev/full", marks=needs_full_device)])
def test_an_error_that_cannot_be_shown_keeps_its_status_and_stays_off_stdout(redirection):
    result = run(redirection, "no-such-command")
    assert (result.returncode, result.stdout) == (2, "")


@slow
@needs_full_device
def test_results_are_the_same_whatever_becomes_of_the_other_streams(model, tmp_path):
    (tmp_path / "in").write_text("one\n")
    files = ["--input", str(tmp_path / "in"), "--output", str(tmp_path / "out")]
    assert run("<&- >&- 2>&-", "generate", model, *files, *GREEDY).returncode == 0
    text = json.loads((tmp_path / "out").read_text())["text"]
    result = run("2>/dev/full", "generate", model, "-p", "one", *GREEDY)
    assert (result.returncode, result.stdout) == (0, text)
