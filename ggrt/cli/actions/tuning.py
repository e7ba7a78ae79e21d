"""`/set`: change a flag in the middle of a chat."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import click

from ggrt.cli.options.talk import Talk
from ggrt.errors import InputError
from ggrt.sampling.settings import LIMITS, Sampling

_SETTABLE = {*LIMITS, "samplers", "predict", "reasoning"}
_ALWAYS_SHOWN = "temperature", "top_k", "top_p", "min_p", "predict", "reasoning"
_OLLAMAS = {"num-predict": "predict"}


def parse_setting(name: str, value: str) -> str:
    """Check a value for the flag of some `name`, with or without its dashes. Return the parameter's name."""
    spelling = name.lstrip("-").replace("_", "-")
    spelling = _OLLAMAS.get(spelling, spelling)
    options = [each for each in _options().values() if spelling in (flag.lstrip("-") for flag in each.opts)]
    if not options:
        raise InputError(
            f"{name:.40} cannot be set in a chat", "name a sampling flag such as temp, or n or reasoning"
        )
    _value(options[0], value)
    return str(options[0].name)


def tuned(talk: Talk, settings: Mapping[str, str]) -> Talk:
    """Return the flags with some values changed, by the names of their parameters."""
    options = _options()
    values = {name: _value(options[name], text) for name, text in settings.items() if name in options}
    try:
        prompting = replace(talk.prompting, predict=values.pop("predict", talk.prompting.predict))
        chatting = replace(talk.chatting, reasoning=values.pop("reasoning", talk.chatting.reasoning))
    except click.UsageError as error:
        raise InputError(error.message) from None
    return replace(talk, prompting=prompting, chatting=chatting, sampling=replace(talk.sampling, **values))


def setting_phrases(talk: Talk, sampling: Sampling) -> Iterator[str]:
    """List the main settings in effect, and any other that is not at its default, as /set takes them."""
    values = vars(sampling) | {"predict": talk.prompting.predict, "reasoning": talk.chatting.reasoning}
    for name, option in _options().items():
        if name in _ALWAYS_SHOWN or values[name] != getattr(Sampling, name):
            flag = next(flag for flag in option.opts if flag.startswith("--"))
            yield f"{flag[2:]} {';'.join(sampling.samplers) if name == 'samplers' else values[name]}"


def _options() -> dict[str, click.Parameter]:
    params = click.get_current_context().command.params
    return {option.name: option for option in params if option.name and option.name in _SETTABLE}


def _value(option: click.Parameter, text: str) -> Any:
    try:
        return option.type.convert(text, option, None)
    except click.BadParameter as error:
        raise InputError(f"{option.opts[-1].lstrip('-')}: {error.message}") from None
