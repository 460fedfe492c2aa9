"""Broken entries in the cache of compiled programs. JAX reads its settings once, so each case has a process."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import resource, sys
from pathlib import Path
import jax
from jaxinfer.runtime.compilation_cache import keep_programs_in

folder, events = Path(sys.argv[1]), []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
keep_programs_in(folder)

def comes_from_cache():
    jax.clear_caches()
    events.clear()
    assert int(jax.jit(lambda x: x + 1)(1)) == 2
    return "/jax/compilation_cache/cache_hits" in events

limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
assert not comes_from_cache() and not comes_from_cache() and not list(folder.glob("*-cache"))
resource.setrlimit(resource.RLIMIT_FSIZE, limits)

assert not comes_from_cache() and comes_from_cache()
[entry] = folder.glob("jit__lambda*-cache")
whole = entry.read_bytes()
for broken in (b"", whole[: len(whole) // 2], bytes(len(whole))):
    entry.write_bytes(broken)
    assert not comes_from_cache() and comes_from_cache()
"""


@pytest.mark.smoke
def test_empty_and_torn_entries_are_written_again_and_a_full_disk_is_one_warning(tmp_path):
    command = [sys.executable, "-W", "error::UserWarning", "-c", SCRIPT, str(tmp_path)]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("Cannot write to") == 1
