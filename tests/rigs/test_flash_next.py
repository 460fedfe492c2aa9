"""Qwen3.8-Flash-Next as a 3-bit GGUF, on an RTX 5070 with 64 GB of RAM."""

import pytest

from jaxinfer.models.checkpoints import describe_model, open_checkpoint
from jaxinfer.options import EngineOptions
from jaxinfer.planner.plan import make_plan
from jaxinfer.planner.problem import Problem
from tests.planner.shapes import kinds_in, machine
from tests.rigs.headers import iq3_xxs_experts, write_header


@pytest.mark.slow
def test_rig_l_has_its_experts_in_ram_and_leaves_the_table_in_the_checkpoint(tmp_path):
    first_part, _ = write_header(tmp_path, "qwen3.8-flash-next", iq3_xxs_experts, parts=3)
    model = describe_model(open_checkpoint(first_part, EngineOptions()), EngineOptions())
    plan = make_plan(Problem(model, machine("5070", 59), EngineOptions(), None))
    disk = plan.to_json()["disk"]

    assert plan.fits and plan.max_model_len >= 32768
    assert (kinds_in(plan, "host"), kinds_in(plan, "disk")) == ({"embedding", "experts"}, set())
    assert (disk["weights_bytes"], disk["table_bytes"]) == (0, 320_001_536 * 160 // 32 * 18)
