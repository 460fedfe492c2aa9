"""Settings that every test shares. They must be in place before JAX starts.

With `JAX_PLATFORMS=cuda,cpu`, the kernels and the engine are tested on a card.
"""

import os
import signal
from pathlib import Path

import pytest

from tests import seeded

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "16")
# Compiled programs are kept between runs, away from the user's own cache.
os.environ.setdefault("JAXINFER_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "jaxinfer"))
if ON_CARD := "cuda" in os.environ["JAX_PLATFORMS"]:
    # Tests share the card with each other's models, and with the processes that they start.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


# These run tiny models and matrices, so nearly all of their time is compiling.
MOSTLY_COMPILING = {"engine", "formats", "models", "ops", "quant", "runtime"}


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="compile every test's programs as a user's are")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        seeded.write_all()


def pytest_sessionstart():
    """Without this, a run that was meant for a card would pass on the CPU."""
    if not ON_CARD:
        return
    from jaxinfer.errors import UsageError
    from jaxinfer.runtime.backend import start_cuda

    try:
        start_cuda()
    except UsageError as error:
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)


@pytest.fixture(autouse=True)
def compiles_quickly(request):
    """Without LLVM's optimisations, which take two fifths of the time. `--optimised` puts them back."""
    import jax

    folder = request.path.relative_to(Path(__file__).parent).parts[0]
    is_marked = any(map(request.node.get_closest_marker, ("optimised", "slow", "smoke")))
    is_quick = folder in MOSTLY_COMPILING and not (is_marked or ON_CARD or request.config.getoption("optimised"))
    jax.config.update("jax_disable_most_optimizations", is_quick)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def heeds_ctrl_c():
    """A shell starts a background job with SIGINT ignored, and the processes that a test starts would inherit that."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)
