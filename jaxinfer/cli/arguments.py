"""Reads a command line, over a `--config` file, into a command's options.

argparse cannot: a switch here may be followed by `true`, by `false` or by the model, and a value may start with a dash.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxinfer import units
from jaxinfer.cli.command import Command, Invocation
from jaxinfer.errors import UsageError
from jaxinfer.options import EngineOptions, Option, Options, ServerOptions, did_you_mean, flag, option

Setting = tuple[str, Any]

_TRUTH_WORDS = ("true", "false", "yes", "no", "on", "off", "1", "0")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelOptions(Options):
    model: str | None = option(
        None,
        units.read_path,
        "MODEL",
        "A folder, a `.gguf` file, a hub id, `org/name:Q4_K_M`, or a converted checkpoint. It may also stand alone.",
        "-m",
    )
    config: str | None = option(
        None, units.read_path, "FILE", "A YAML file whose keys are these options' names. Flags override it."
    )


def groups_of(command: Command) -> tuple[type[Options], ...]:
    return (ModelOptions, *command.groups) if "MODEL" in command.positionals else command.groups


def read_arguments(name: str, command: Command, words: Sequence[str]) -> Invocation | None:
    """None if they ask for help."""
    groups = groups_of(command)
    # A server's command line or config can be planned or tried as it stands.
    borrowed = (ServerOptions,) if EngineOptions in groups and ServerOptions not in groups else ()
    declared = {key: each for group in (*borrowed, *groups) for key, each in group.declared().items()}
    if {"-h", "--help"} & set(words):
        return None

    flags, bare, further_names = _split(name, words, declared)
    typed = _latest(flags, declared)
    configured: dict[str, Any] = {}
    if "config" in typed:
        from jaxinfer.cli.config_file import read_config

        configured = read_config(ModelOptions.parse(config=typed["config"]).config or "", declared)
    has_model = "model" in typed or "model" in configured
    while further_names and len(bare) + has_model < len(command.positionals):
        bare.append(further_names.pop()[1])
    for index, word in further_names:
        flags[index] = flags[index][0], f"{flags[index][1]},{word}"
    settings = _latest([*configured.items(), *flags], declared)
    for group in borrowed:
        if unused := [flag(key) for key in group.declared() if key in settings]:
            logger.info("Only `serve` uses %s.", ", ".join(unused))

    parsed = {
        group: group.parse(**{key: settings[key] for key in group.declared() if key in settings}) for group in groups
    }
    # The model of a config file gives way to one on the command line; that of a flag does not.
    if "model" in typed or ("model" in settings and len(bare) < len(command.positionals)):
        bare.insert(0, ModelOptions.parse(model=settings["model"]).model or "")
    return Invocation(_positionals(name, command, bare), parsed)


def _split(
    name: str, words: Sequence[str], declared: Mapping[str, Option]
) -> tuple[list[Setting], list[str], list[tuple[int, str]]]:
    """The flags in order, the words that stand alone, and those that follow a list of names, with its flag's index."""
    keys = dict(_spellings(declared))
    flags: list[Setting] = []
    bare: list[str] = []
    further_names: list[tuple[int, str]] = []
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if word == "--":
            return flags, bare + rest, further_names
        if not word.startswith("-"):
            if flags and declared[flags[-1][0]].read is units.read_names:
                further_names.append((len(flags) - 1, word))
            else:
                bare.append(word)
            continue

        spelling, equals, attached = word.partition("=")
        spelling = spelling.replace("_", "-")
        if spelling not in keys:
            hint = did_you_mean(spelling, keys)
            raise UsageError(f"`jaxinfer {name}` has no option {word.partition('=')[0]}.{hint} --help lists them all.")
        key = keys[spelling]
        if spelling == flag(f"no_{key}"):
            if equals:
                raise UsageError(f"{spelling} takes no value. Write {flag(key)}=true or {flag(key)}=false.")
            flags.append((key, False))
        elif equals:
            flags.append((key, attached))
        elif declared[key].is_switch:
            flags.append((key, rest.pop(0) if rest and rest[0].lower() in _TRUTH_WORDS else True))
        elif rest and rest[0].partition("=")[0].replace("_", "-") not in keys:
            flags.append((key, rest.pop(0)))
        else:
            raise UsageError(f"{flag(key)} needs a value: {flag(key)} {declared[key].metavar}")
    return flags, bare, further_names


def _spellings(declared: Mapping[str, Option]) -> Iterator[tuple[str, str]]:
    for key, each in declared.items():
        yield flag(key), key
        if each.short_flag:
            yield each.short_flag, key
        if each.is_switch:
            yield flag(f"no_{key}"), key


def _latest(settings: Iterable[Setting], declared: Mapping[str, Option]) -> dict[str, Any]:
    """A later setting overrides an earlier one, also one that says the same thing in other words."""
    latest: dict[str, Any] = {}
    for key, value in settings:
        rivals = {other for other in latest if _meaning(other, declared) == _meaning(key, declared)}
        if declared[key].stands_for and str(value).lower() in _TRUTH_WORDS[1::2]:
            rivals = {key}
        latest = {other: kept for other, kept in latest.items() if other not in rivals} | {key: value}
    return latest


def _meaning(key: str, declared: Mapping[str, Option]) -> str:
    shorthand = declared[key].stands_for
    return shorthand[0] if shorthand else key


def _positionals(name: str, command: Command, words: Sequence[str]) -> dict[str, str]:
    usage = " ".join(["jaxinfer", name, *command.positionals, "[options]"])
    if len(words) > len(command.positionals):
        raise UsageError(f"{words[len(command.positionals)]!r} is one word too many. Quote text with spaces: {usage}")
    if len(words) < len(command.positionals):
        raise UsageError(f"{command.positionals[len(words)]} is missing: {usage}")
    return dict(zip(command.positionals, words, strict=True))
