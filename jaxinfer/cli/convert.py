"""`jaxinfer convert`: writes any readable checkpoint in the converted format."""

import logging
import time
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from jaxinfer.cli.command import Command, Invocation
from jaxinfer.cli.loading import open_model
from jaxinfer.errors import UsageError
from jaxinfer.options import EngineOptions, Option, Options, switch
from jaxinfer.units import format_bytes

logger = logging.getLogger(__name__)


def _engine_option(name: str) -> Any:
    return field(default=getattr(EngineOptions, name), metadata={"option": EngineOptions.declared()[name]})


@dataclass(frozen=True)
class ConvertOptions(Options):
    force: bool = switch(False, "Replace OUT if it is a converted checkpoint. Nothing else is ever replaced.")


@dataclass(frozen=True)
class SourceOptions(Options):
    """The engine options that decide what is read. The others would change nothing in the result."""

    quantization: str | None = _engine_option("quantization")
    load_format: str = _engine_option("load_format")
    tokenizer: str | None = _engine_option("tokenizer")
    chat_template: str | None = _engine_option("chat_template")
    revision: str | None = _engine_option("revision")
    download_dir: str | None = _engine_option("download_dir")
    language_model_only: bool = _engine_option("language_model_only")
    mmproj: str | None = _engine_option("mmproj")
    trust_remote_code: bool = _engine_option("trust_remote_code")

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return super().declared() | {name: each for name, each in EngineOptions.declared().items() if each.stands_for}

    def __post_init__(self) -> None:
        if self.quantization == "auto":
            raise UsageError(
                "-q auto depends on the hardware, and a converted checkpoint suits any. Give int8 or int4."
            )


def run(invocation: Invocation) -> None:
    from jaxinfer.formats.converted import check_destination, write_converted
    from jaxinfer.formats.converted.writer import joined_with_tower
    from jaxinfer.models.additions import with_tower
    from jaxinfer.models.checkpoints import describe_model
    from jaxinfer.progress import loading_progress

    options, force = (
        EngineOptions(**asdict(invocation.options(SourceOptions))),
        invocation.options(ConvertOptions).force,
    )
    out, inputs = Path(invocation.positionals["OUT"]).expanduser(), _inputs(invocation.model, options)
    check_destination(out, force=force, inputs=inputs)
    if options.trust_remote_code:
        logger.info("--trust-remote-code changes nothing: no code from a checkpoint is ever run.")

    if (source := open_model(invocation.model, options)).adapter_folder:
        raise UsageError(f"{source.name} is an adapter. Convert its base, and give the adapter with --lora-modules.")
    model = with_tower(describe_model(source, options, with_mtp=True), options)
    checkpoint = model.checkpoint
    if model.tower and options.load_format != "dummy":
        checkpoint = joined_with_tower(checkpoint, model.tower.source)
    elif model.why_no_tower:
        logger.info("The vision tower is left out: %s", model.why_no_tower)
    if options.tokenizer:
        checkpoint.load_tokenizer()  # The writer does without an absent tokenizer, but this one was asked for.
    started = time.monotonic()
    logger.info(
        "Converting %s: %d tensors, %s.",
        checkpoint.name,
        len(checkpoint.tensors),
        checkpoint.quantization or "not quantized",
    )
    progress = partial(loading_progress, activity="Converting")
    written_bytes = write_converted(checkpoint, out, force=force, inputs=inputs, progress=progress)
    logger.info("Wrote %s of weights in %.0f s.", format_bytes(written_bytes), time.monotonic() - started)
    print(out)


def _inputs(model: str, options: EngineOptions) -> list[Path]:
    without_tag = model.rpartition(":")[0]
    return [
        Path(name).expanduser()
        for name in (model, without_tag, options.tokenizer, options.chat_template, options.mmproj)
        if name
    ]


COMMAND = Command(run, (ConvertOptions, SourceOptions), positionals=("MODEL", "OUT"))
