"""The sampling flags that `generate` and `chat` share."""

from dataclasses import asdict, dataclass
from typing import Any

from jaxinfer import units
from jaxinfer.options import Options, option, switch

DEFAULT_MAX_TOKENS = 256


@dataclass(frozen=True)
class SamplingOptions(Options):
    max_tokens: int | None = option(
        None,
        units.read_tokens,
        "TOKENS",
        f"The longest answer. Default: {DEFAULT_MAX_TOKENS} for `generate`, and the rest of the context for `chat`.",
    )
    temperature: float | None = option(
        None, units.read_number, "T", "0 always takes the likeliest token. Default: the checkpoint's, or 1."
    )
    top_k: int | None = option(None, units.whole_number(-1), "N", "Draw among this many likeliest tokens.")
    top_p: float | None = option(None, units.read_number, "P", "Draw among the likeliest tokens that add up to this.")
    min_p: float | None = option(None, units.read_number, "P", "Leave out tokens below this share of the likeliest.")
    repetition_penalty: float | None = option(None, units.read_number, "X", "Above 1, makes used tokens less likely.")
    stop: str | None = option(None, str, "TEXT", "End the answer before this text.")
    ignore_eos: bool = switch(False, "Go on past the model's end of text.")

    def keywords(self) -> dict[str, Any]:
        """For `SamplingParams`."""
        return asdict(self)
