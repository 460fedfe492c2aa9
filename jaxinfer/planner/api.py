"""Plans a model, named as a user names it, for this machine."""

import logging
import os
from dataclasses import replace
from typing import Any

from jaxinfer.errors import UsageError
from jaxinfer.formats.checkpoint import Checkpoint
from jaxinfer.hardware.cpu_timings import cpu_timings
from jaxinfer.hardware.detection import detect_hardware
from jaxinfer.models.additions import describe_stored
from jaxinfer.models.checkpoints import describe_model, open_checkpoint
from jaxinfer.models.description import ModelDescription
from jaxinfer.options import EngineOptions
from jaxinfer.planner.plan import Plan, make_plan
from jaxinfer.planner.problem import Job, Problem
from jaxinfer.planner.speed import encodings_on_cpu
from jaxinfer.units import format_bytes

Model = str | os.PathLike[str] | Checkpoint

logger = logging.getLogger(__name__)


def plan(model: str | os.PathLike[str], **options: Any) -> Plan:
    """Says what fits and where it goes, from headers alone. If nothing fits, the plan's `fits` is false."""
    return plan_with(model, EngineOptions.parse(**options))


def plan_with(
    model: Model, options: EngineOptions, job: Job | None = None, *, to_load: bool = False, is_command: bool = False
) -> Plan:
    """A plan `to_load` keeps to what this machine has, whatever the options allow.

    One with a job, or that `is_command` with a job of unknown size, takes no requests from others.
    """
    if to_load:
        refuse_another_machine(options)
    hardware = detect_hardware(options)
    if to_load and options.host_memory and options.host_memory > hardware.host.available_bytes:
        logger.info("Keeping to the %s of RAM that is available.", format_bytes(hardware.host.available_bytes))
        options = replace(options, host_memory=None)
    checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(os.fspath(model), options)
    stored = describe_stored(checkpoint, options, has_requests=job is None and not is_command)
    planned = make_plan(Problem(stored, hardware, options, job, describe_draft(options)))
    # A timing's buffer is no part of a plan's memory, so a command that loads uses only the timings that were kept.
    return with_timings([planned], may_time=not to_load)[0]


def refuse_another_machine(options: EngineOptions) -> None:
    if flags := options.other_machine_flags:
        rehearsal = "To rehearse a rig on this machine, use --device-memory."
        advice = rehearsal if options.gpus else "Leave it out. JAXINFER_NUM_THREADS limits the cores that are used."
        raise UsageError(f"{flags[0]} is for `plan` only. {advice}")


def with_timings(plans: list[Plan], *, may_time: bool) -> list[Plan]:
    """Gives plans for this machine the timings of its CPU, if they compute on it."""
    layout = plans[0].layout
    hardware = layout.problem.hardware
    encodings = {encoding for each in plans if each.fits for encoding in encodings_on_cpu(each.layout)}
    if layout.problem.options.other_machine_flags or not encodings or not hardware.has_native_kernels:
        return plans
    timings = cpu_timings(encodings, hardware.host, exact=layout.exact, may_time=may_time)
    return [replace(each, timings=timings) for each in plans]


def prepare(model: Model, options: EngineOptions, job: Job | None = None) -> tuple[ModelDescription, Plan]:
    """For a caller that loads without showing the plan: refuses what does not fit, and logs the plan's warnings."""
    planned = plan_with(model, options, job, to_load=True)
    planned.require_fit()
    for warning in planned.warnings:
        logger.warning(warning)
    return planned.description, planned


def describe_draft(options: EngineOptions) -> ModelDescription | None:
    if options.speculative_config is None or options.speculative_config.model is None:
        return None
    # What the options say of the model's files does not hold for the draft's.
    own = replace(options, quantization=None, revision=None, tokenizer=None, chat_template=None, mmproj=None)
    if (checkpoint := open_checkpoint(options.speculative_config.model, own)).adapter_folder:
        raise UsageError(f"{checkpoint.name} is an adapter, which a draft model may not be. Name a whole model.")
    return describe_model(checkpoint, own)
