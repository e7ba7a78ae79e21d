"""The flags that say how to sample."""

import dataclasses
import functools
import math
import os
import re
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ggrt.cli.options import values
from ggrt.cli.options.parsing import Callback, Decorator, at_most_one
from ggrt.cli.options.shared import repeated_option, value_option
from ggrt.datasets.text import read_text
from ggrt.errors import InputError
from ggrt.sampling.settings import LIMITS, MAX_BIAS, MAX_BREAKER_LENGTH, STAGES, Sampling, stage_names

_FIELDS = [field.name for field in dataclasses.fields(Sampling)]
_LETTERS = {stage.letter: name for name, stage in STAGES.items()}


def _names(text: str) -> tuple[str, ...]:
    return tuple(map(values.choice(*STAGES), stage_names(text)))


def _letters(text: str) -> tuple[str, ...]:
    return tuple(_LETTERS[values.choice(*_LETTERS)(letter)] for letter in text)


def _bias(text: str) -> tuple[tuple[int, float]]:
    if not (match := re.fullmatch(r"([0-9]{1,9})([-+].+)", text)):
        raise ValueError(f"{text!r:.60} is not a token's id and a signed number, such as 15043+1 or 2-inf")
    banned = match[2].lower() in ("-inf", "-infinity")
    return ((int(match[1]), -math.inf if banned else values.number(-MAX_BIAS, MAX_BIAS)(match[2])),)


def _breaker(text: str) -> tuple[str]:
    if not 1 <= len(text) <= MAX_BREAKER_LENGTH:
        raise ValueError(f"give 1 to {MAX_BREAKER_LENGTH} characters, or `none`")
    return (text,)


def _number(*names: str, help: str) -> Decorator:
    """Declare a numeric flag.

    The last name is the field of `Sampling`, which gives its limits and default.
    """
    least, most, whole = LIMITS[names[-1]]
    read = values.integer(int(least), int(most)) if whole else values.number(least, most)
    return value_option(*names, read=read, default=getattr(Sampling, names[-1]), help=help)


_OPTIONS = (
    _number("-s", "--seed", "seed", help="-1 for a random seed."),
    _number("--temp", "--temperature", "temperature", help="0 or less always takes the likeliest token."),
    _number("--top-k", "top_k", help="Keep the N likeliest tokens; 0 for all."),
    _number("--top-p", "top_p", help="Keep the likeliest tokens that add up to this probability."),
    _number("--min-p", "min_p", help="Keep tokens with at least this share of the best one's probability."),
    _number("--typical", "--typical-p", "typical_p", help="Keep the most typical tokens, up to this mass."),
    _number(
        "--top-nsigma", "--top-n-sigma", "top_n_sigma", help="Keep logits within N deviations of the best."
    ),
    _number("--repeat-penalty", "repeat_penalty", help="Above 1, make recent tokens less likely."),
    _number("--presence-penalty", "presence_penalty", help="Subtract this from each recent token's logit."),
    _number("--frequency-penalty", "frequency_penalty", help="Subtract this for each time that it came."),
    _number("--repeat-last-n", "repeat_last_n", help="How many tokens count as recent; -1 for all."),
    _number("--dry-multiplier", "dry_multiplier", help="Above 0, penalise tokens that lengthen a repeat."),
    _number("--dry-base", "dry_base", help="How much DRY's penalty grows with each token of the repeat."),
    _number("--dry-allowed-length", "dry_allowed_length", help="The longest repeat that DRY lets pass."),
    _number("--dry-penalty-last-n", "dry_penalty_last_n", help="How many tokens DRY searches; -1 for all."),
    repeated_option(
        *("--dry-sequence-breaker", "dry_sequence_breakers"),
        read=_breaker,
        metavar="TEXT",
        help=r'Text that ends a repeat, in place of \n : " and *; or none. Can be repeated.',
    ),
    _number("--xtc-probability", "xtc_probability", help="How often to exclude the top choices."),
    _number("--xtc-threshold", "xtc_threshold", help="The probability that makes a token a top choice."),
    _number("--dynatemp-range", "dynatemp_range", help="Let entropy move the temperature this far each way."),
    _number("--dynatemp-exp", "dynatemp_exponent", help="The power of the entropy that moves it."),
    _number("--mirostat", "mirostat", help="1 or 2 replaces the samplers with that version of mirostat."),
    _number("--mirostat-lr", "mirostat_learning_rate", help="Mirostat's learning rate."),
    _number("--mirostat-ent", "mirostat_entropy", help="Mirostat's target surprise, in bits."),
    value_option(
        "--samplers", read=_names, metavar="A;B;...", help=f"The samplers, in order: {'; '.join(STAGES)}."
    ),
    value_option(
        *("--sampling-seq", "--sampler-seq", "sampler_letters"),
        read=_letters,
        metavar="LETTERS",
        help=f"The same, with a letter for each: {''.join(_LETTERS)}.",
    ),
    repeated_option(
        *("-l", "--logit-bias"),
        read=_bias,
        metavar="ID+BIAS",
        help="Add to a token's logit, as in 15043+1, or ban it, as in 2-inf. Can be repeated.",
    ),
    click.option("--ignore-eos", is_flag=True, help="Ban the tokens that end a text."),
    click.option("--grammar", metavar="GBNF", help="Allow only text that this grammar describes."),
    value_option("--grammar-file", read=Path, metavar="FILE", help="Read the grammar from a file."),
    click.option("-j", "--json-schema", metavar="JSON", help="Allow only JSON that fits; {} for any object."),
    value_option("-jf", "--json-schema-file", read=Path, metavar="FILE", help="Read the schema from a file."),
)


def sampling_options(callback: Callback) -> Callback:
    """Declare the sampling flags. They reach a command as one argument, `sampling`."""

    @functools.wraps(callback)
    def gather(**given: Any) -> Any:
        ours = {
            name: given.pop(name)
            for name in (*_FIELDS, "sampler_letters", "grammar_file", "json_schema_file")
        }
        return callback(**given, sampling=_sampling(click.get_current_context(), ours))

    decorated: Callback = gather
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def flag_for(name: str) -> str:
    """Return the flag of the running command that sets a parameter or a field of `Sampling`."""
    ctx = click.get_current_context()
    if name == "samplers" and ctx.params["sampler_letters"] is not None:
        name = "sampler_letters"
    return next(option.opts[0] for option in ctx.command.params if option.name == name)


def _sampling(ctx: click.Context, options: dict[str, Any]) -> Sampling:
    flags = {option.name: option.opts[0] for option in ctx.command.params if option.name}
    given = {
        name: value
        for name, value in options.items()
        if ctx.get_parameter_source(name) is not ParameterSource.DEFAULT
    }
    for rivals in (
        ("samplers", "sampler_letters"),
        ("grammar", "grammar_file", "json_schema", "json_schema_file"),
    ):
        at_most_one({flags[name]: given.get(name) for name in rivals})
    if "sampler_letters" in given:
        given["samplers"] = given.pop("sampler_letters")
    if "logit_bias" in given:
        given["logit_bias"] = _summed(given["logit_bias"])
    if "dry_sequence_breakers" in given:
        given["dry_sequence_breakers"] = _breakers(
            given["dry_sequence_breakers"], ctx.params.get("escape") is not False
        )
    texts = {name: given.pop(name) for name in list(given) if name.startswith(("grammar", "json_schema"))}
    return _with_text(given, texts)


def _with_text(settings: dict[str, Any], texts: dict[str, Any]) -> Sampling:
    """Add the grammar or schema, from its flag or its file."""
    for name in ("grammar", "json_schema"):
        if path := texts.get(f"{name}_file"):
            settings = settings | {name: read_text(path)}
            try:
                return Sampling(**settings)
            except InputError as error:
                raise InputError(f"{path}: {error.cause}", *error.remedies) from None
    return Sampling(**settings, **texts)


def _summed(biases: tuple[tuple[int, float], ...]) -> dict[int, float]:
    sums: dict[int, float] = {}
    for token, bias in biases:
        sums[token] = sums.get(token, 0) + bias
    return sums


def _breakers(texts: tuple[str, ...], escape: bool) -> list[str]:
    kept: list[str] = []
    for text in texts:
        if text == "none":
            kept.clear()
        else:
            kept.append(os.fsdecode(values.unescape(os.fsencode(text))) if escape else text)
    return kept
