"""The options for several models and for replicas, and what they come to for each model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxinfer import units
from jaxinfer.cli.command import Invocation
from jaxinfer.cli.sampling import SamplingOptions
from jaxinfer.errors import UsageError
from jaxinfer.options import EngineOptions, Options, ServerOptions, did_you_mean, flag, option
from jaxinfer.planner.fleet_plan import MOST_MODELS, Wanted
from jaxinfer.units import whole_number

_GROUPS = (EngineOptions, ServerOptions, SamplingOptions)
_OF_THE_SERVER = (
    *("host", "port", "api_key", "allowed_origins", "shutdown_timeout"),
    *("gpus", "cpu_cores", "host_bandwidth", "nnodes", "node_rank", "master_addr", "master_port"),
)
_BUDGETS = ("host_memory", "device_memory")
_OF_ONE_MODEL = (
    *("quantization", "load_in_4bit", "load_in_8bit", "tokenizer", "chat_template", "revision", "pooling"),
    *("speculative_config", "tensor_parallel_size", "pipeline_parallel_size", "expert_cache"),
    *("mmproj", "enable_lora", "lora_modules", "max_lora_rank", "max_loras"),
    *("limit_mm_per_prompt", "image_max_tokens"),
    *("served_model_name", "tool_call_parser", "reasoning_parser"),
)
"""As flags, these are for MODEL alone."""
_MOST_REPLICAS = 64


def read_added_models(value: Any) -> tuple[tuple[str, str], ...]:
    pairs = [str(each).partition("=") for each in (value if isinstance(value, list | tuple) else [value])]
    if not all(name.strip() and model.strip() for name, _, model in pairs):
        raise ValueError("NAME=MODEL")
    return tuple((name.strip(), model) for name, _, model in pairs)


def _read_models(value: Any) -> tuple[tuple[str, dict[str, Any]], ...]:
    """By name, or as a list in which each has a `name`. A model with no options may be given alone."""
    expected = ValueError('each name with its options, such as {"small": {"model": "MODEL", "dtype": "float32"}}')
    try:
        named = [(None, each) for each in value] if isinstance(value, list) else units.read_object(value).items()
    except ValueError:
        raise expected from None
    models = []
    for name, given in named:
        own = given if isinstance(given, Mapping) else {"model": given}
        settings = {key.strip().lstrip("-").lower().replace("-", "_"): each for key, each in own.items()}
        if not isinstance(model := settings.get("model"), str) or not model.strip():
            raise expected
        models.append((units.read_text(settings.pop("name", name or model)), settings))
    return tuple(models)


@dataclass(frozen=True)
class SeveralModelsOptions(Options):
    add_model: tuple[tuple[str, str], ...] = option(
        (), read_added_models, "NAME=MODEL", "Serve this model too, under this name. It may be repeated."
    )
    models: tuple[tuple[str, dict[str, Any]], ...] = option(
        (),
        _read_models,
        "JSON",
        "Further models by name, each with `model` and its own options. MODEL may be left out.",
    )
    data_parallel_size: int = option(1, whole_number(1, _MOST_REPLICAS), "N", "Replicas of MODEL.", "-dp")
    idle_timeout: float | None = option(
        None, units.read_seconds, "SECONDS", "Unload a model that has had no request for this long. Default: never."
    )

    @property
    def need_a_front(self) -> bool:
        return bool(self.add_model or self.models or self.data_parallel_size > 1 or self.idle_timeout)


class Member(NamedTuple):
    wanted: Wanted
    invocation: Invocation
    """As if this model alone had been named, with its own options."""


def members_of(invocation: Invocation) -> list[Member]:
    several, settings = invocation.options(SeveralModelsOptions), invocation.settings
    if invocation.engine.nnodes > 1:
        raise UsageError("Several models, -dp and --idle-timeout work on one host only. Leave them out with --nnodes.")
    given = {key: value for key, value in settings.items() if any(key in group.declared() for group in _GROUPS)}
    shared = {key: value for key, value in given.items() if key not in (*_BUDGETS, *_OF_ONE_MODEL)}
    first = {key: value for key, value in given.items() if key in _OF_ONE_MODEL}
    if "data_parallel_size" in settings:
        first["data_parallel_size"] = several.data_parallel_size
    entries = [*((name, {"model": model}) for name, model in several.add_model), *several.models]
    if invocation.model:
        names = ServerOptions.parse(served_model_name=first.get("served_model_name")).served_model_name
        entries.insert(0, (names[0] if names else invocation.model, {"model": invocation.model}))
    if len(entries) > MOST_MODELS:
        raise UsageError(f"{len(entries)} models are named, and a server takes {MOST_MODELS}.")

    members, names_seen = [], set()
    for index, (name, own) in enumerate(entries):
        try:
            member = _member(name, own | (first if index == 0 else {}), shared, is_first=index == 0)
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
        for each in (
            *member.invocation.options(ServerOptions).served_model_name,
            *dict(member.wanted.options.lora_modules),
        ):
            if each in names_seen:
                raise UsageError(f"Two models are named {each!r:.80}. Give each a name of its own.")
            names_seen.add(each)
        members.append(member)
    return members


def _member(name: str, own: dict[str, Any], shared: Mapping[str, Any], *, is_first: bool) -> Member:
    model = units.read_path(own.pop("model"))
    replicas = SeveralModelsOptions.parse(data_parallel_size=own.pop("data_parallel_size", None)).data_parallel_size
    known = [key for group in _GROUPS for key in group.declared()]
    for key in own:
        if key in _OF_THE_SERVER:
            raise UsageError(f"{flag(key)} is for the whole server. Give it outside `models`.")
        if key not in known:
            raise UsageError(f"There is no option {key!r:.80}.{did_you_mean(key, known)}")
    aliases = ServerOptions.parse(served_model_name=own.get("served_model_name")).served_model_name
    settings = {**shared, **own, "served_model_name": tuple(dict.fromkeys((name, *aliases)))}
    groups = {group: group.parse(**{k: v for k, v in settings.items() if k in group.declared()}) for group in _GROUPS}
    invocation = Invocation({"MODEL": model}, groups, settings)  # type: ignore[arg-type]
    inherited = () if is_first else tuple(shared.keys() - own.keys())
    return Member(Wanted(name, model, invocation.engine, replicas, inherited), invocation)
