"""Builds a command's argparse parser from its options' declarations, and reads a command line over `--config`."""

import argparse
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxinfer import units
from jaxinfer.cli.command import Command, Invocation
from jaxinfer.cli.fleet import SeveralModelsOptions
from jaxinfer.cli.pasted import ROWS, PastedFlags, Setting, is_flag
from jaxinfer.cli.sampling import SamplingOptions
from jaxinfer.errors import UsageError
from jaxinfer.options import EngineOptions, Option, Options, ServerOptions, did_you_mean, flag, option

Pair = tuple[str, Any]

_TRUTH_WORDS = ("true", "false", "yes", "no", "on", "off", "1", "0")
# argparse takes a word that starts with a dash for a flag, and a prompt may start with one. So each word that is no
# flag gets this mark in front, which no command line can hold.
_MARK = "\0"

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


def title_of(group: type[Options]) -> str:
    return re.sub(r"(?<=.)([A-Z])", r" \1", group.__name__).capitalize().replace("gpu", "GPU")


def spellings_of(key: str, option: Option) -> list[str]:
    return [flag(key), *filter(None, [option.short_flag])]


def explanation_of(group: type[Options], key: str) -> str:
    option, default = group.declared()[key], getattr(group, key, None)
    if option.is_switch or default in (None, (), "auto"):
        return option.help
    return f"{option.help} Default: {default:{'g' if isinstance(default, float) else ''}}."


class _Record(argparse.Action):
    """Keeps flags and lone words in the order in which they were typed, since a later flag overrides an earlier one."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, spelling: str | None = None) -> None:
        if spelling is None:
            namespace.bare.append(values.removeprefix(_MARK))
        elif self.nargs == "+":
            namespace.further_names += [(len(namespace.flags), each.removeprefix(_MARK)) for each in values[1:]]
            namespace.flags.append((self.dest, values[0].removeprefix(_MARK)))
        elif not isinstance(values, str):
            namespace.flags.append((self.dest, self.const))
        elif self.nargs == "?" and values.startswith(_MARK) and values[1:].lower() not in _TRUTH_WORDS:
            # The word after this switch is not its value, so it may be the model.
            namespace.flags.append((self.dest, True))
            namespace.bare.append(values[1:])
        else:
            namespace.flags.append((self.dest, values.removeprefix(_MARK)))


class CommandParser(argparse.ArgumentParser):
    """Values stay text here, and each group of options reads its own."""

    def __init__(self, name: str, command: Command, summary: str = "") -> None:
        super().__init__(
            prog=f"jaxinfer {name}",
            usage=" ".join(["jaxinfer", name, *command.positionals, "[options]"]),
            description=summary,
            epilog="The flags of llama-server and vLLM are taken too." if EngineOptions in command.groups else None,
            formatter_class=partial(argparse.HelpFormatter, max_help_position=6),
            add_help=False,
            exit_on_error=False,
        )
        self.groups = groups_of(command)
        # A server's command line or config can be planned or tried as it stands.
        lent = (ServerOptions, SeveralModelsOptions, SamplingOptions) if EngineOptions in self.groups else ()
        self.borrowed = [group for group in lent if group not in self.groups]
        self.own_keys = {key for group in self.groups for key in group.declared()}
        self.declared: dict[str, Option] = {}
        self._flags: dict[str, argparse.Action] = {}
        self.pasted = PastedFlags(self.declared)
        self._pasted_settings: defaultdict[int, list[Setting]] = defaultdict(list)
        """By how many of our own flags come before them."""
        for group in (*self.borrowed, *self.groups):
            self._declare(group)
        for positional in command.positionals:
            self.add_argument(positional, action=_Record, help=argparse.SUPPRESS).required = False

    def split(self, words: Sequence[str]) -> tuple[list[Pair], list[str], list[tuple[int, str]]]:
        """The flags in order, the lone words, and those that follow a list of names, with the index of its flag."""
        respelled, after_dashes = self._respell(words)
        try:
            found, extras = self.parse_known_args(respelled, argparse.Namespace(flags=[], bare=[], further_names=[]))
        except argparse.ArgumentError as error:
            spelling = str(error.argument_name).split("/")[0]
            key = self._flags[spelling].dest
            if self.declared[key].is_switch:
                raise UsageError(f"{spelling} takes no value. Write {flag(key)}=true or {flag(key)}=false.") from None
            raise UsageError(f"{spelling} needs a value: {spelling} {self.declared[key].metavar}") from None
        return found.flags, [*found.bare, *(each[1:] for each in extras), *after_dashes], found.further_names

    @property
    def pasted_model(self) -> Setting | None:
        return next((each for some in self._pasted_settings.values() for each in some if each.key == "model"), None)

    def with_pasted(self, flags: Sequence[Pair]) -> list[Pair]:
        """Our own flags, as `split` gave them, and what the others come to. Every flag that is not taken is named."""
        settings = list(self._pasted_settings[0])
        for count, pair in enumerate(flags, start=1):
            settings += [*self.pasted.with_our_values(Setting(*pair)), *self._pasted_settings[count]]
        if problems := list(dict.fromkeys(self.pasted.problems)):
            heading = [f"{len(problems)} flags need a change:"] if len(problems) > 1 else []
            raise UsageError("\n  ".join([*heading, *problems]))
        return self.pasted.joined(settings)

    def _declare(self, group: type[Options]) -> None:
        add = partial(self.add_argument_group(title_of(group)).add_argument, action=_Record)
        for key, each in group.declared().items():
            if group in self.borrowed and key in self.own_keys:
                continue
            self.declared[key] = each
            text = explanation_of(group, key).replace("`", "").replace("%", "%%")
            shown = argparse.SUPPRESS if group in self.borrowed else text
            nargs = "?" if each.is_switch else "+" if each.takes_several else None
            metavar = "true|false" if each.is_switch else each.metavar
            actions = [add(*spellings_of(key, each), dest=key, nargs=nargs, const=True, metavar=metavar, help=shown)]
            if each.is_switch:
                actions.append(add(flag(f"no_{key}"), dest=key, nargs=0, const=False, help=argparse.SUPPRESS))
            self._flags |= {spelling: action for action in actions for spelling in action.option_strings}

    def _respell(self, words: Sequence[str]) -> tuple[list[str], Sequence[str]]:
        """Gives flags their dashed spelling, and marks the other words. Those after `--` come back apart."""
        respelled: list[str] = []
        awaits_value, own_flags, next_index = False, 0, 0
        for index, word in enumerate(words):
            if index < next_index:
                continue
            typed, equals, attached = word.partition("=")
            spelling = typed.replace("_", "-")
            action = self._flags.get(spelling) if word.startswith("-") else None
            takes_value = action is not None and not self.declared[action.dest].is_switch
            if action:
                respelled += [spelling, _MARK + attached] if equals and takes_value else [spelling + equals + attached]
                own_flags += 1
            elif awaits_value or not word.startswith("-"):
                respelled.append(_MARK + word)
            elif word == "--":
                return respelled, words[index + 1 :]
            else:
                settings, taken = self._read_foreign(word, words[index + 1 :])
                self._pasted_settings[own_flags] += settings
                next_index = index + 1 + taken
            awaits_value = takes_value and not equals
        return respelled, ()

    def _read_foreign(self, word: str, following: Sequence[str]) -> tuple[list[Setting], int]:
        runs_a_model = EngineOptions in self.groups
        if runs_a_model and (found := self.pasted.read(word, following)):
            return found
        typed = word.partition("=")[0]
        spelling = typed.replace("_", "-")
        # Among hundreds of flags, one is always somewhat alike.
        likened = partial(did_you_mean, spelling, least_likeness=0.75)
        hint = likened(self._flags) or likened(ROWS if runs_a_model else ())
        self.pasted.problems.append(f"`{self.prog}` has no option {typed}.{hint} Drop it, or see --help.")
        return [], sum(not is_flag(each) for each in following[:1])


def read_arguments(name: str, command: Command, words: Sequence[str]) -> Invocation:
    parser = CommandParser(name, command)
    declared = parser.declared
    flags, bare, further_names = parser.split(words)
    typed = _latest(flags, declared)
    configured: dict[str, Any] = {}
    if "config" in typed:
        from jaxinfer.cli.config_file import read_config

        configured = read_config(ModelOptions.parse(config=typed["config"]).config or "", declared)
    has_model = "model" in typed or "model" in configured or parser.pasted_model is not None
    while further_names and len(bare) + has_model < len(command.positionals):
        bare.append(further_names.pop()[1])
    for index, word in further_names:
        key, earlier = flags[index]
        if key == "lora_modules":  # A path may hold a comma.
            flags[index] = key, [*([earlier] if isinstance(earlier, str) else earlier), word]
        else:
            flags[index] = key, f"{earlier},{word}"
    flags = parser.with_pasted(flags)
    if parser.pasted_model and bare:
        raise UsageError(f"{parser.pasted_model.typed} and {bare[0]} both name the model. Drop one.")
    settings = _latest([*configured.items(), *flags], declared)
    if added := [value for key, value in flags if key == "add_model"]:
        settings["add_model"] = added
    borrowed = (key for group in parser.borrowed for key in group.declared() if key not in parser.own_keys)
    if unused := [flag(key) for key in borrowed if key in settings]:
        logger.info("`%s` does not use %s.", parser.prog, ", ".join(unused))

    parsed = {
        group: group.parse(**{key: settings[key] for key in group.declared() if key in settings})
        for group in parser.groups
    }
    # The model of a config file gives way to one on the command line; that of a flag does not.
    if "model" in typed or ("model" in settings and len(bare) < len(command.positionals)):
        bare.insert(0, ModelOptions.parse(model=settings["model"]).model or "")
    if not bare and settings.get("models") and SeveralModelsOptions in parsed:
        bare = [""]
    return Invocation(_positionals(command, bare, str(parser.usage)), parsed, settings)


def _latest(settings: Iterable[Pair], declared: Mapping[str, Option]) -> dict[str, Any]:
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


def _positionals(command: Command, words: Sequence[str], usage: str) -> dict[str, str]:
    if len(words) > len(command.positionals):
        raise UsageError(f"{words[len(command.positionals)]!r} is one word too many. Quote text with spaces: {usage}")
    if len(words) < len(command.positionals):
        raise UsageError(f"{command.positionals[len(words)]} is missing: {usage}")
    return dict(zip(command.positionals, words, strict=True))
