"""llama.cpp's way of reading a command line, on top of click's.

click would read an unknown `-fx` as `-f x`. Here a flag is a whole word: one that the command declares, one
of llama.cpp's that changes nothing, or an error.
"""

import dataclasses
import functools
import re
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import click
from click.shell_completion import CompletionItem

from ggrt.cli import terminal
from ggrt.cli.options import defaults, llama_flags
from ggrt.cli.options.flags import commands_of, nearest, options_of, owners, remark_inert, remarks

Callback: TypeAlias = Callable[..., Any]
Decorator: TypeAlias = Callable[[Callback], Callback]


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # a shell is asking how to complete the line
            for parameter in self.params:
                parameter.shell_complete = functools.partial(suggestions, parameter)  # type: ignore[method-assign]
            return super().parse_args(ctx, args)
        args = _checked(ctx, args)
        if not isinstance(self, click.Group):
            found, _, order = self.make_parser(ctx).parse_args(list(args))
            typed = {each.name: found[each.name] for each in order if _is_typed(found.get(each.name or ""))}
            # --help must work with a faulty file, and must not show a key from a sound one.
            if not any(each.is_eager for each in order):
                defaults.fill_in(ctx, self.configured_as(ctx, typed), typed)
        return super().parse_args(ctx, args)

    def configured_as(self, ctx: click.Context, typed: Mapping[Any, object]) -> click.Command:
        """Return the command whose variables and defaults this one takes."""
        return self

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.params.pop("log_disable", False):
            terminal.silence()
        for remark in remarks(ctx):
            terminal.note(remark)
        return super().invoke(ctx)


class Group(Command, click.Group):
    pass


class OptionalValue(click.Option):
    """A flag whose value is `bare` when another flag, or nothing, follows it."""

    def __init__(self, *names: Any, bare: str, **more: Any) -> None:
        super().__init__(*names, **more)
        self.bare = bare


def option_group(name: str, settings: type[Any], *options: Decorator) -> Decorator:
    """Declare options that reach a command as one argument, `name`: a dataclass with a field for each."""

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def gather(**values: Any) -> Any:
            fields = [field.name for field in dataclasses.fields(settings) if field.name in values]
            gathered = settings(**{field: values.pop(field) for field in fields})
            return callback(**values, **{name: gathered})

        decorated: Callback = gather
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


def at_most_one(given: dict[str, object]) -> None:
    """Refuse flags that contradict each other. One that is absent has the value None."""
    if len(flags := [flag for flag, value in given.items() if value is not None]) > 1:
        raise click.UsageError(f"{' and '.join(flags)} cannot be used together; give one of them")


def _checked(ctx: click.Context, arguments: list[str]) -> list[str]:
    """Return the arguments with every flag in its declared spelling, and refuse unknown flags."""
    options = _options(ctx)
    checked: list[str] = []
    rest = deque(arguments)
    while rest:
        argument = rest.popleft()
        is_flag = _is_flag(argument)
        if argument == "--" or not (is_flag or ctx.allow_interspersed_args):
            return [*checked, argument, *rest]
        if not is_flag:
            checked.append(argument)
            continue
        flag, equals, value = argument.partition("=") if argument.startswith("--") else (argument, "", "")
        spelling = flag.replace("_", "-") if flag.startswith("--") else flag
        if spelling not in options:
            if not (inert := llama_flags.inert(spelling, ctx.command.name)):
                raise click.UsageError(f"{ctx.command_path} has no flag {flag:.80}; {_remedy(ctx, spelling)}")
            _let_pass(ctx, flag, inert, value if equals else None, rest)
            continue
        checked.append(spelling + equals + value)
        option = options[spelling]
        if equals or option.is_flag:
            continue
        if isinstance(option, OptionalValue) and (not rest or _is_flag(rest[0])):
            checked.append(option.bare)
        else:
            checked.append(_value(ctx, flag, rest))
    return checked


def _is_flag(argument: str) -> bool:
    return argument.startswith("-") and argument != "-"


def _is_typed(value: object) -> bool:
    """Tell a parsed value from what click puts for an argument that is missing."""
    return isinstance(value, str | int | list) or (isinstance(value, tuple) and bool(value))


def _options(ctx: click.Context) -> dict[str, click.Option]:
    helping = ctx.command.get_help_option(ctx)
    return options_of(ctx.command) | (dict.fromkeys(helping.opts, helping) if helping else {})


def _value(ctx: click.Context, flag: str, rest: deque[str]) -> str:
    if not rest:
        raise click.UsageError(f"{flag} needs a value; see `{ctx.command_path} --help`")
    return rest.popleft()


def _let_pass(
    ctx: click.Context, flag: str, inert: llama_flags.Inert, attached: str | None, rest: deque[str]
) -> None:
    """Check the flag's value, and take it from `rest` if it is there."""
    if attached is None and inert.can_stand_alone:
        # What follows is its value only if it reads as one: it may be a model's name.
        with suppress(IndexError, ValueError):
            inert.read(rest[0])
            rest.popleft()
    else:
        try:
            inert.read(_value(ctx, flag, rest) if attached is None else attached)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint=f"'{flag}'") from None
    remark_inert(flag, inert)


def _remedy(ctx: click.Context, flag: str) -> str:
    if advice := llama_flags.alternative(flag):
        return advice
    if others := owners(flag, commands_of(ctx)):
        return f"it is for `{ctx.find_root().command_path} {'|'.join(others)}`"
    similar = nearest(flag, _options(ctx))
    return f"did you mean {similar}?" if similar else f"see `{ctx.command_path} --help`"


def suggestions(parameter: click.Parameter, _: click.Context, typed: str) -> list[CompletionItem]:
    """List what a shell should offer for a value. Its placeholder, such as FILE or `N|auto|all`, tells."""
    placeholder = (parameter.metavar or "").strip("[]")
    if isinstance(parameter, click.Argument) or placeholder.startswith("FILE"):
        return [CompletionItem(typed, type="file")]
    words = filter(re.compile(r"[a-z0-9_]+").fullmatch, placeholder.split("|"))
    return [CompletionItem(word) for word in words if word.startswith(typed)]
