"""What the process holds besides the model's arrays. `benchmarks/memory.py` checks these figures."""

from jaxinfer.planner.problem import Problem, Setup
from jaxinfer.units import MIB


def process_bytes(problem: Problem, setup: Setup) -> int:
    return 500 * MIB
