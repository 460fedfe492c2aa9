"""Writes `--help` from the options' declarations."""

import re
import shutil
import textwrap
from collections.abc import Mapping

from jaxinfer.cli.arguments import groups_of
from jaxinfer.cli.command import Command
from jaxinfer.options import Option, Options, flag

_INDENT = " " * 6
_WIDEST = 110


def overview(summaries: Mapping[str, str]) -> str:
    commands = [f"  {name:<11}{summary}" for name, summary in summaries.items()]
    closing = "`jaxinfer COMMAND --help` lists a command's options."
    return "\n".join(["usage: jaxinfer COMMAND MODEL [options]", "", *commands, "", closing])


def command_help(name: str, summary: str, command: Command) -> str:
    width = min(max(shutil.get_terminal_size().columns, 40), _WIDEST)
    lines = [" ".join(["usage: jaxinfer", name, *command.positionals, "[options]"]), "", summary]
    for group in groups_of(command):
        lines += ["", f"{title_of(group)}:"]
        for key, each in group.declared().items():
            lines.append(f"  {spelling_of(key, each)}")
            text = explanation_of(group, key).replace("`", "")
            lines += textwrap.wrap(
                text, width, initial_indent=_INDENT, subsequent_indent=_INDENT, break_on_hyphens=False
            )
    return "\n".join(lines)


def title_of(group: type[Options]) -> str:
    return re.sub(r"(?<=.)([A-Z])", r" \1", group.__name__).capitalize().replace("gpu", "GPU")


def spelling_of(key: str, option: Option) -> str:
    return f"{', '.join(filter(None, [flag(key), option.short_flag]))} {option.metavar}".strip()


def explanation_of(group: type[Options], key: str) -> str:
    option, default = group.declared()[key], getattr(group, key, None)
    if option.is_switch or default in (None, (), "auto"):
        return option.help
    return (
        f"{option.help} Default: {default:g}." if isinstance(default, float) else f"{option.help} Default: {default}."
    )
