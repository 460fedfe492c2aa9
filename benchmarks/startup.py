"""Times commands from their start to their first output, in turn with importing jax and flax. Caches are warm."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
LLAMA_70B = str(Path(__file__).parents[1] / "checkpoints/llama-3-70b")
JAXINFER = [sys.executable, "-m", "jaxinfer"]
GENERATE = [*JAXINFER, "generate", "-p", "Once upon a time,", "--max-tokens=2", "--temperature=0"]
IMPORT = "Importing jax and flax.nnx"


def seconds_to_first_output(command: list[str]) -> float:
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.communicate()
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs

    with tempfile.TemporaryDirectory() as converted:
        subprocess.run([*JAXINFER, "convert", LARGE, converted, "-q", "int4"], check=True, stdout=sys.stderr)
        commands = {
            IMPORT: [sys.executable, "-u", "-c", "import jax, flax.nnx; print()"],
            "`plan`, Llama 3 70B on four cards": [*JAXINFER, "plan", LLAMA_70B, "--gpus=4x3090", "-q", "int4"],
            "`generate`, 135M": [*GENERATE, SMALL],
            "`generate`, 1.7B, `-q int4`": [*GENERATE, LARGE, "-q", "int4"],
            "`generate`, 1.7B, converted to int4": [*GENERATE, converted],
        }
        _warm_up, *rounds = [list(map(seconds_to_first_output, commands.values())) for _ in range(runs + 1)]
    medians = dict(zip(commands, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    print("| To the first output of | Seconds | Against the import |\n|---|--:|--:|")
    for name, seconds in medians.items():
        print(f"| {name} | {seconds:.1f} | {seconds / medians[IMPORT]:.2f} |")


if __name__ == "__main__":
    main()
