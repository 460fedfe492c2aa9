"""Kernels are traced on one thread while another lowers them."""

import subprocess
import sys

import pytest

from tests.gpus import needs_cuda_plugin

FIRST_LOWERING = """
import sys
import jax
import numpy as np
from jax._src.effects import EffectTypeSet
from jaxinfer.pallas import triton
from tests.gpus import compile_for

def copy(x):
    def kernel(source, target):
        triton.store(target, triton.count(32), values=triton.load(source, triton.count(32)))
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return triton.launch(kernel, (x,), result, name="copy", grid=(1,), warps=1, stages=1, interpret=interpret)

interpret, x, added = sys.argv[1] == "cpu", np.ones(32, np.float32), []
EffectTypeSet.add_type = lambda _, effect: added.append(effect)
jax.jit(copy).lower(x) if interpret else compile_for((8, 6), copy, x)
assert not added, added
"""


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=needs_cuda_plugin)])
def test_the_first_lowering_changes_no_set_that_tracing_reads(platform, pytestconfig):
    command = [sys.executable, "-c", FIRST_LOWERING, platform]
    finished = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
