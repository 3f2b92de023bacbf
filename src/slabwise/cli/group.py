"""What holds for every subcommand: a flag given twice is not dropped, and a summary is whole."""

import inspect
from typing import Any

import click

from slabwise.cli.options import names
from slabwise.errors import note

# A script sets these and its numbers, and its caller overrides them. They choose no data or output.
_SETTINGS = ("memory", "scratch", "scheduler")


class Commands(click.Group):
    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        """Left to itself, click would cut the summary to fit one line."""
        summary = inspect.cleandoc(cmd.help or "").partition("\n\n")[0]
        cmd.short_help = cmd.short_help or " ".join(summary.split())
        super().add_command(cmd, name)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        return name, command, rest if command is None else _with_repeats_joined(command, rest)


def _with_repeats_joined(command: click.Command, words: list[str]) -> list[str]:
    """click keeps only a flag's last value. Lists of names are joined, and a conflict refused."""
    options = [p for p in command.params if isinstance(p, click.Option) and not p.multiple]
    end = words.index("--") if "--" in words else len(words)
    for option in options:
        if {*option.opts} & {*words[:end]} and {*option.secondary_opts} & {*words[:end]}:
            raise click.UsageError(
                f"{option.opts[0]} and {option.secondary_opts[0]} contradict each other. "
                "Leave one out."
            )
    valued = {option.name: option for option in options if not option.is_flag}
    gatherer = click.Command(
        command.name,
        {"ignore_unknown_options": True, "allow_extra_args": True},
        params=[click.Option([*o.opts, str(name)], multiple=True) for name, o in valued.items()],
        add_help_option=False,
    )
    joined = []
    for name, values in gatherer.make_context(
        None, [*words], resilient_parsing=True
    ).params.items():
        flag, distinct = valued[name].opts[0], list(dict.fromkeys(values or ()))
        if len(distinct) > 1 and valued[name].callback is names:
            joined.append(f"{flag}={','.join(distinct)}")
        elif len(distinct) > 1 and (
            name in _SETTINGS or valued[name].type in (click.INT, click.FLOAT)
        ):
            if "--quiet" not in words[:end]:
                note(f"{flag} is given more than once. The last counts: {values[-1]}.")
        elif len(distinct) > 1:
            raise click.UsageError(
                f"{flag} is given as {distinct[0]!r} and again as {distinct[1]!r}. Give it once."
            )
    return [*words[:end], *joined, *words[end:]]
