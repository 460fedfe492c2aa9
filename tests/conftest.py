"""Settings that every test shares. They must be in place before JAX starts."""

import os
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "16")
# Compiled programs are kept between runs, away from the user's own cache.
os.environ.setdefault("JAXINFER_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "jaxinfer"))
