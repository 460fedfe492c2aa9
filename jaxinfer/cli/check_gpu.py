"""`jaxinfer check-gpu`: tests and times the kernels and the engine on this machine's GPU, and reports on each step."""

import json
import os
import platform
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jaxinfer import __version__, units
from jaxinfer.bench.visit.parts import PARTS, Part, Setting
from jaxinfer.bench.visit.supervisor import PartRecord, PartRun, allowances
from jaxinfer.cli.command import Command, Invocation
from jaxinfer.cli.standard_streams import require_stdout
from jaxinfer.errors import UsageError
from jaxinfer.options import EngineOptions, Options, option, switch

# The rest is for starting, and for ending a last process that hangs.
_SHARE_FOR_PARTS = 0.97
# The interpreter on a busy CPU is that much slower than a card's compiler.
_REHEARSAL_PATIENCE = 5


def _read_parts(value: Any) -> tuple[str, ...]:
    read_part = units.one_of(*(part.name for part in PARTS))
    return tuple(str(read_part(name)) for name in units.read_names(value))


@dataclass(frozen=True)
class CheckGpuOptions(Options):
    rehearse: bool = switch(False, "Take each step at a toy size on the CPU, with the GPU kernels interpreted.")
    json: str | None = option(
        None, units.read_path, "FILE", "Save every result, plan and log in this file, which is updated after each part."
    )
    minutes: int = option(8, units.whole_number(1, 600), "N", "The time for all parts. What does not fit is skipped.")
    only: tuple[str, ...] | None = option(
        None, _read_parts, "PART[,PART...]", f"Run only some of {', '.join(f'`{part.name}`' for part in PARTS)}."
    )


def run(invocation: Invocation) -> int:
    options = invocation.options(CheckGpuOptions)
    if not options.json:
        require_stdout()
    parts = [part for part in PARTS if part.name in (options.only or [part.name])]
    if options.rehearse:
        parts = [replace(part, hang_seconds=_REHEARSAL_PATIENCE * part.hang_seconds) for part in parts]
    report: dict[str, Any] = _describe_machine(options.rehearse) | {"passed": None, "parts": []}
    _save(report, options.json)
    cards = ", ".join(gpu["name"] for gpu in report["gpus"]) or "the CPU, as a rehearsal whose timings mean nothing"
    print(f"jaxinfer {__version__}, jax {report['jax']}, on {cards}", flush=True)

    failed, cut_short = [], []
    with tempfile.TemporaryDirectory() as folder:
        for part, seconds in allowances(parts, _SHARE_FOR_PARTS * 60 * options.minutes):
            print(f"\n{part.name}, in at most {seconds:.0f} s", flush=True)
            record = PartRecord(part.name, seconds)
            PartRun(part, Setting(options.rehearse, Path(folder)), record, partial(_show, part)).run()
            counts = Counter(step["status"] for step in record.steps)
            print(f"  {', '.join(f'{n} {status}' for status, n in counts.items())}, in {record.seconds:.0f} s")
            failed += [part.name] * bool(counts["failed"] and not part.is_survey)
            cut_short += [part.name] * (record.seconds >= seconds and bool(counts["unfinished"] + counts["skipped"]))
            report["parts"].append(asdict(record))
            _save(report, options.json)

    _save(report | {"passed": not failed, "out_of_time": cut_short}, options.json)
    print(f"\nFAILED: {', '.join(failed)}." if failed else "\nNo check that ran has failed.")
    if cut_short:
        print(f"Time ran out for some steps. To run them, add --only {','.join(cut_short)} or more --minutes.")
    return int(bool(failed))


def _describe_machine(rehearse: bool) -> dict[str, Any]:
    """This process never starts JAX, so it takes no GPU memory and outlives any fault."""
    from jaxinfer.hardware.detection import detect_hardware
    from jaxinfer.hardware.host import is_wsl

    hardware = detect_hardware(EngineOptions(device="cpu" if rehearse else "auto"))
    if not rehearse and not hardware.gpus:
        notes = [note.removeprefix("Running on the CPU. ") for note in hardware.notes]
        cause = notes[0] if notes else "No NVIDIA GPU is visible."
        raise UsageError(f"check-gpu needs a GPU. {cause}\nWith --rehearse it runs at a toy size on the CPU.")
    return {
        "jaxinfer": __version__,
        "jax": version("jax"),
        "python": platform.python_version(),
        "system": platform.platform(),
        "wsl": is_wsl(),
        "rehearsal": rehearse,
        "host": asdict(hardware.host),
        "gpus": [asdict(gpu) for gpu in hardware.gpus],
    }


def _show(part: Part, message: dict[str, Any]) -> None:
    if "warning" in message:
        print(f"  warning: {message['warning']}", flush=True)
    elif message["text"]:
        labels = {"passed": "", "failed": "unusable " if part.is_survey else "FAILED "}
        label = labels.get(message["status"], f"{message['status']} ")
        print(f"  {label}{message['name']}: {message['text']}", flush=True)


def _save(report: dict[str, Any], path: str | None) -> None:
    if path is None:
        return
    try:
        with open(path, "w") as file:
            json.dump(report, file, indent=1)
            file.flush()
            if os.path.isfile(path):  # A fault in the driver may take the machine down.
                os.fsync(file.fileno())
    except OSError as error:
        raise UsageError(f"--json cannot write {path}: {error.strerror}. Name a file that can be written.") from None


COMMAND = Command(run, (CheckGpuOptions,), positionals=())
