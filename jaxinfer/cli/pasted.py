"""Reads other servers' flags off a command line, by the table in `foreign_flags.py`, and joins them to our own."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from jaxinfer import units
from jaxinfer.cli import foreign_flags
from jaxinfer.cli.foreign_flags import CACHE_TYPES, FOREIGN_VALUES, Meaning, Rule
from jaxinfer.errors import UsageError
from jaxinfer.options import Option, flag

logger = logging.getLogger(__name__)

# The plan suggests flags to append to a command, so ours may follow a pasted flag and override it.
_SUGGESTED = ("max_model_len", "max_num_seqs", "kv_cache_dtype", "tensor_parallel_size")
_OBJECTS = ("speculative_config", "default_chat_template_kwargs", "override_generation_config", "limit_mm_per_prompt")


class Setting(NamedTuple):
    key: str
    value: Any
    typed: str = ""
    """The pasted flag that it comes from; empty for one of our own."""

    @property
    def source(self) -> str:
        key, _, inner = self.key.partition(".")
        return self.typed or (f"{flag(key)} with {inner} {self.value}" if inner else f"{flag(key)} {self.value}")


class Row(NamedTuple):
    takes: str
    rule: Rule

    @property
    def is_optional(self) -> bool:
        return self.takes.startswith("[")

    def values_in(self, following: Sequence[str]) -> Sequence[str]:
        if self.is_optional:
            return [word for word in following[:1] if word.lower() in self.takes.strip("[]").split("|")]
        values = list(takewhile(lambda word: not is_flag(word), following))
        return values if self.takes.endswith("...") else values[: bool(self.takes)]


def _rows(table: Mapping[str, Rule]) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    for usage, rule in table.items():
        words = usage.split()
        takes = "" if is_flag(words[-1]) else words.pop()
        rows |= dict.fromkeys(words, Row(takes, rule))
    return rows


def is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))


ROWS = _rows(foreign_flags.LLAMA_SERVER) | _rows(foreign_flags.VLLM)


class PastedFlags:
    """What has been read of one command line."""

    def __init__(self, declared: Mapping[str, Option]) -> None:
        self._declared = declared
        self._notes: defaultdict[str, list[str]] = defaultdict(list)
        self.problems: list[str] = []

    def read(self, word: str, following: Sequence[str]) -> tuple[list[Setting], int] | None:
        """The flag's settings, and how many of the following words it takes. None if nobody has this flag."""
        typed, equals, attached = word.partition("=")
        name, _, inner = typed.partition(".")  # vLLM takes `--option.key value` for any option that takes JSON.
        name = name.replace("_", "-")
        if inner and (key := name.removeprefix("--").replace("-", "_")) in _OBJECTS:
            row = Row("VALUE", lambda value: Meaning({f"{key}.{inner.replace('-', '_')}": _json_or_text(value)}))
        elif name in ROWS and (not inner or ROWS[name].takes == "OBJECT"):
            row = ROWS[name]
        else:
            return None
        values = [attached] if equals else row.values_in(following)
        shown = " ".join([typed, *values])
        if equals and (not row.takes or row.is_optional) and not row.values_in(values):
            self.problems.append(f"{typed} takes {row.takes or 'no value'}, not {attached[:80]!r}.")
        elif row.takes and not row.is_optional and not values:
            self.problems.append(f"{typed} needs a value: {typed} {row.takes}")
        else:
            return self._apply(row.rule, typed, " ".join(values), shown), 0 if equals else len(values)
        return [], 0

    def with_our_values(self, setting: Setting) -> list[Setting]:
        pattern, rule = FOREIGN_VALUES.get(setting.key, ("", None))
        if not rule or setting.typed or not re.fullmatch(pattern, str(setting.value), re.IGNORECASE):
            return [setting]
        return self._apply(rule, flag(setting.key), setting.value, setting.source)

    def joined(self, settings: Sequence[Setting]) -> list[tuple[str, Any]]:
        """Settings of our options alone. Those that no pasted flag touches stay as they were typed, in order."""
        settings = self._with_one_cache_type(_with_breakers_listed(_with_file_as_tag(settings)))
        touched = {each.key.partition(".")[0] for each in settings if each.typed}
        latest: dict[str, Setting] = {}
        for setting in settings:
            for part in self._parts(setting) if setting.key.partition(".")[0] in touched else ():
                self._check(latest.get(part.key, part), part)
                latest[part.key] = part

        values: dict[str, Any] = {}
        for setting in latest.values():
            key, _, inner = setting.key.partition(".")
            values[key] = values.get(key, {}) | {inner: setting.value} if inner else setting.value
        if values.get("speculative_config", {}).keys() == {"num_speculative_tokens"}:
            del values["speculative_config"]
            unused = latest.pop("speculative_config.num_speculative_tokens")
            self._notes["nothing guesses without --spec-type or a draft model"].append(unused.source)
        if (context := latest.get("max_model_len")) and context.typed and "max_num_seqs" in values:
            self._notes["each request may have this whole context"].append(context.typed.split()[0])
        for note, flags in self._notes.items():
            logger.info("%s: %s.", ", ".join(dict.fromkeys(flags)), note)
        return [
            *((each.key, each.value) for each in settings if each.key.partition(".")[0] not in touched),
            *values.items(),
        ]

    def _apply(self, rule: Rule, typed: str, value: str, shown: str) -> list[Setting]:
        try:
            meaning = rule(value)
            for key, item in meaning.settings.items():
                if key in self._declared:
                    self._declared[key].read(item)
        except ValueError as expected:
            self.problems.append(f"{typed} takes {expected}, not {value[:80]!r}.")
            return []
        if meaning.refusal:  # Without its value, which may be a secret.
            self.problems.append(f"{typed}: {meaning.refusal}.")
        if meaning.note:
            self._notes[meaning.note].append(typed)
        return [Setting(key, item, shown) for key, item in meaning.settings.items()]

    def _parts(self, setting: Setting) -> list[Setting]:
        """Several flags may each give some keys of one object."""
        if setting.key not in _OBJECTS:
            return [setting]
        try:
            items = units.read_object(setting.value).items()
        except ValueError as expected:
            raise UsageError(f"{flag(setting.key)} takes {expected}, not {setting.value[:80]!r}.") from None
        return [Setting(f"{setting.key}.{key}", item, setting.typed) for key, item in items]

    def _check(self, earlier: Setting, later: Setting) -> None:
        is_repeated = earlier.typed.split()[:1] == later.typed.split()[:1]
        if is_repeated or self._value_of(earlier) == self._value_of(later):
            return
        if later.typed or later.key not in _SUGGESTED:
            raise UsageError(f"{earlier.source} and {later.source} contradict each other. Drop one.")
        self._notes[f"{later.source} comes later, and overrides it"].append(earlier.source)

    def _value_of(self, setting: Setting) -> Any:
        try:
            return self._declared[setting.key].read(setting.value)
        except (KeyError, ValueError):
            return setting.value

    def _with_one_cache_type(self, settings: Sequence[Setting]) -> Sequence[Setting]:
        halves = {each.key: each for each in settings if each.key.startswith("kv_cache_dtype.")}
        if not halves:
            return settings
        for each in halves.values():
            if each.value.lower() not in CACHE_TYPES:
                raise UsageError(f"{each.typed}: the cache's type must be one of {', '.join(CACHE_TYPES)}.")
        finest = min(halves.values(), key=lambda each: list(CACHE_TYPES).index(each.value.lower()))
        chosen = CACHE_TYPES[finest.value.lower()]
        self._notes[f"keys and values are both kept as with --kv-cache-dtype {chosen}"] += [
            each.typed for each in halves.values()
        ]
        whole = Setting("kv_cache_dtype", chosen, finest.typed)
        return [whole if each is finest else each for each in settings if each is finest or each.key not in halves]


def _with_file_as_tag(settings: Sequence[Setting]) -> Sequence[Setting]:
    if not (files := [each for each in settings if each.key == "model.file"]):
        return settings
    if not any(each.key == "model" and each.typed for each in settings):
        raise UsageError(f"{files[-1].typed} names a file of a repository. Add -hf ORG/NAME.")
    tag = PurePosixPath(files[-1].value).name
    return [
        each._replace(value=f"{each.value.partition(':')[0]}:{tag}") if each.key == "model" and each.typed else each
        for each in settings
        if each not in files
    ]


def _with_breakers_listed(settings: Sequence[Setting]) -> Sequence[Setting]:
    if not (items := [each for each in settings if each.key == "dry_sequence_breakers.item"]):
        return settings
    breakers = [each.value.replace("\\n", "\n") for each in items if each.value != "none"]
    return [
        *(each for each in settings if each not in items),
        Setting("dry_sequence_breakers", breakers, items[0].typed),
    ]


def _json_or_text(value: str) -> Any:
    try:
        return units.read_object(f'{{"value": {value}}}')["value"]
    except ValueError:
        return value
