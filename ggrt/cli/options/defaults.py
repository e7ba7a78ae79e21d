"""Fill in the flags that a command line leaves out: first from variables, and then from the user's file."""

from collections.abc import Mapping
from typing import Any

import click

from ggrt.cli.options.configuration import Configuration
from ggrt.cli.options.flags import Default, commands_of, options_of, remark
from ggrt.cli.options.variables import from_variables

_TAKEN = "ggrt.defaults"  # in a context's `meta`, by parameter

# Flags that set one thing in different ways. Any of them overrides a weaker source's others.
_RIVALS = (
    "--model --hf-repo",
    "--model-draft --hf-repo-draft",
    "--lora --lora-scaled",
    "--rope-scale --rope-freq-scale",
    "--cpu-moe --n-cpu-moe",
    "--system-prompt --system-prompt-file",
    "--chat-template --chat-template-file",
    "--prompt-cache-all --prompt-cache-ro",
    "--samplers --sampling-seq",
    "--grammar --grammar-file --json-schema --json-schema-file",
)
# And flags that override the others named with them, but not the other way round.
_OVERRIDING = (
    ("--model", "--hf-file"),
    ("--api-key-file", "--api-key"),
    ("--no-context-shift", "--keep"),
    (
        "--no-conversation --in-prefix --in-suffix --in-prefix-bos",
        "--system-prompt --system-prompt-file --chat-template --chat-template-file --chat-template-kwargs "
        "--reasoning --reasoning-effort --reasoning-budget --reasoning-budget-message",
    ),
)


def fill_in(ctx: click.Context, command: click.Command, typed: Mapping[Any, object]) -> None:
    """Give a context the defaults of a `command`. `typed` has the command line's values, by parameter."""
    assert command.name
    configuration, options = Configuration(commands_of(ctx)), options_of(command)
    preset = typed.get("preset")
    layers = [
        list(from_variables(command)),
        *configuration.layers(command.name, preset if isinstance(preset, str) else None),
    ]
    settled: set[str] = set()  # the flags that a stronger source has overridden
    for parameter in ctx.command.params:
        if parameter.name in typed:
            settled |= _overridden(parameter, typed[parameter.name])
    taken: dict[str, Default] = {}
    ctx.meta[_TAKEN], ctx.default_map = taken, {}
    for layer in layers:
        if any(each.flag in settled for each in layer if "--hf-repo" in options[each.flag].opts):
            settled.add("--hf-file")  # it names a file of the repository that was overridden
        for default in [each for each in layer if settled.isdisjoint(options[each.flag].opts)]:
            option = options[default.flag]
            assert option.name
            taken[option.name], ctx.default_map[option.name] = default, _value(default, option)
            settled |= _overridden(option, ctx.default_map[option.name])
    if variables := [each.name for each in taken.values() if each.name == each.source]:
        remark(f"from the environment: {', '.join(variables)}")
    if keys := [each.name for each in taken.values() if each.name != each.source]:
        remark(f"from {configuration.path}: {', '.join(keys)}")


def source_of(parameter: str) -> str | None:
    """Return what set a parameter of the running command: `flag`, a variable or a table, if anything did."""
    ctx = click.get_current_context()
    if ctx.get_parameter_source(parameter) is click.core.ParameterSource.COMMANDLINE:
        return "flag"
    default: Default | None = ctx.meta.get(_TAKEN, {}).get(parameter)
    return default.source if default else None


def _value(default: Default, option: click.Option) -> object:
    if isinstance(default.value, bool):
        return default.value != (default.flag in option.secondary_opts)
    return default.value if option.multiple else default.value[0]


def _overridden(parameter: click.Parameter, value: object) -> set[str]:
    """Return the flags that a weaker source can no longer give."""
    if isinstance(parameter, click.Argument):  # a model, if the command takes one by -m too
        given = {"--model"}
    else:
        given = set(parameter.secondary_opts if value is False else parameter.opts)
    if "--hf-repo" in given and ":" in str(value):  # a quant chooses the file too
        given.add("--model")
    rules = [*zip(_RIVALS, _RIVALS, strict=True), *_OVERRIDING]
    losers = [others.split() for flags, others in rules if not given.isdisjoint(flags.split())]
    return set(parameter.opts).union(*losers)
