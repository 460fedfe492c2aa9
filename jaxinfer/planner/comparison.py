"""Plans each quantization of a model for the same hardware, to say which one to download."""

import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from jaxinfer.errors import JaxinferError, UsageError
from jaxinfer.formats.choices import Choice, list_choices
from jaxinfer.hardware.detection import detect_hardware
from jaxinfer.models.additions import describe_stored
from jaxinfer.models.checkpoints import open_checkpoint
from jaxinfer.models.description import ModelDescription
from jaxinfer.models.gguf_estimates import as_ggufs
from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import describe_draft, with_timings
from jaxinfer.planner.plan import Plan, make_plan
from jaxinfer.planner.problem import Problem
from jaxinfer.planner.recommendation import Row, recommend

COMMON_TYPES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M", "IQ3_XXS", "Q2_K", "IQ2_XXS")
# A header on the hub takes several requests.
_HEADERS_AT_ONCE = 4

_Planner = Callable[[ModelDescription, str | None], Plan]

logger = logging.getLogger(__name__)


def compare(model: str, options: EngineOptions) -> list[Row]:
    """Largest first. One is recommended, unless none fits."""
    if options.quantization not in (None, "gguf"):
        raise UsageError(
            f"--compare plans every quantization, and --quantization {options.quantization} only one. Drop either."
        )
    options = replace(options, quantization=None)
    hardware, draft = detect_hardware(options), describe_draft(options)

    def plan_of(stored: ModelDescription, quantization: str | None) -> Plan:
        problem = Problem(stored, hardware, replace(options, quantization=quantization), None, draft)
        return make_plan(problem, advise=False)

    choices = list_choices(model, options)
    rows = _real_files(choices, options, plan_of) if choices else _common_types(model, options, plan_of)
    timed = with_timings([each.plan for each in rows], may_time=True)
    rows = [replace(each, plan=plan) for each, plan in zip(rows, timed, strict=True)]
    rows.sort(key=lambda each: -each.bits_per_weight)
    best = recommend(rows)
    # Advice takes several plans more, so only the row whose notes are shown has it.
    shown = best or rows[-1]
    advised = replace(make_plan(shown.plan.layout.problem), timings=shown.plan.timings)
    return [replace(each, plan=advised, is_recommended=each is best) if each is shown else each for each in rows]


def _real_files(choices: list[Choice], options: EngineOptions, plan_of: _Planner) -> list[Row]:
    """A file that cannot be run is left out, with a warning."""

    def row_of(choice: Choice) -> Row | JaxinferError:
        try:
            checkpoint = replace(open_checkpoint(choice.model, options), name=choice.model)
            return Row(choice.label, (choice.model,), plan_of(describe_stored(checkpoint, options), None))
        except JaxinferError as fault:
            return fault

    if not all(choice.on_disk for choice in choices):
        logger.info("Reading the headers of %d GGUF models from the hub.", len(choices))
    with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        results = list(pool.map(row_of, choices))
    if not (rows := [each for each in results if isinstance(each, Row)]):
        raise next(each for each in results if isinstance(each, JaxinferError))
    for choice, result in zip(choices, results, strict=True):
        if isinstance(result, JaxinferError):
            logger.warning("%s is left out: %s", choice.label, result)

    # Bits say nothing of how two different models compare.
    counts = Counter(row.layer_weights for row in rows)
    usual = max(counts, key=lambda weights: (counts[weights], weights))
    if others := [row.label for row in rows if row.layer_weights != usual]:
        logger.warning("These hold another model than the rest, and are not recommended: %s.", ", ".join(others))
    return [replace(row, is_advisable=row.layer_weights == usual) for row in rows]


def _common_types(model: str, options: EngineOptions, plan_of: _Planner) -> list[Row]:
    source = describe_stored(open_checkpoint(model, options), options)
    checkpoint = source.checkpoint
    rows = [Row(_label(source), (model,), plan_of(source, None))]
    if not checkpoint.quantization and not checkpoint.missing_weights:
        rows += [Row(name, (model, "-q", name), plan_of(source, name)) for name in ("int8", "int4")]
    # A model that was trained with MXFP4 experts gains nothing from more bits, and loses by any other rounding.
    is_native = checkpoint.quantization == "mxfp4"
    types = [name for name in (*COMMON_TYPES, *["MXFP4_MOE"] * is_native) if name != checkpoint.gguf_type]
    for name, (file, estimate) in zip(types, as_ggufs(source, types), strict=True):
        plan = plan_of(replace(source, checkpoint=estimate), None)
        rows.append(Row(name, (file,), plan, is_estimate=True, is_advisable=not is_native or name == "MXFP4_MOE"))
    return rows


def _label(model: ModelDescription) -> str:
    checkpoint = model.checkpoint
    return checkpoint.gguf_type or checkpoint.quantization or model.config.dtype or "float16"
