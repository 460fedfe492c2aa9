"""What every command that loads a model does first: plan it, and show the plan."""

import sys
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from jaxinfer.cli.standard_streams import tell
from jaxinfer.errors import CheckpointError
from jaxinfer.options import EngineOptions

if TYPE_CHECKING:
    from jaxinfer.engine.llm import LLM
    from jaxinfer.formats.checkpoint import Checkpoint
    from jaxinfer.planner.plan import Plan
    from jaxinfer.planner.problem import Job


def open_model(model: str, options: EngineOptions) -> "Checkpoint":
    """Its tokenizer is read once, though both the command and the engine ask for it."""
    from jaxinfer.models.checkpoints import open_checkpoint

    checkpoint = open_checkpoint(model, options)
    if checkpoint.missing_weights and options.load_format != "dummy":
        raise CheckpointError(checkpoint.missing_weights)
    return replace(checkpoint, load_tokenizer=cache(checkpoint.load_tokenizer))


def shown_plan(
    model: "str | Checkpoint", options: EngineOptions, job: "Job | None" = None, *, is_command: bool = False
) -> "Plan":
    from jaxinfer.planner.api import plan_with

    plan = plan_with(model, options, job, to_load=True, is_command=is_command)
    tell(f"{plan}\n")
    plan.require_fit()
    return plan


def load(plan: "Plan", options: EngineOptions, *, warm_up: bool) -> "LLM":
    """A host above rank 0 does its share of the work until rank 0 stops, and never returns."""
    from jaxinfer.engine.llm import LLM

    if options.node_rank:
        follow(plan, options)
        sys.exit(0)
    return LLM.from_plan(plan.description, plan, options, warm_up=warm_up)


def follow(plan: "Plan", options: EngineOptions) -> None:
    from jaxinfer.runtime import loading

    loading.follow(plan.layout, options)
