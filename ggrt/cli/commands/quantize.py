"""`ggrt quantize`."""

import re
from pathlib import Path

import click
from click.core import ParameterSource

from ggrt.cli.options import values
from ggrt.cli.options.jobs import corpus_options
from ggrt.cli.options.parsing import Command, at_most_one, option_group
from ggrt.cli.options.shared import repeated_option, value_option
from ggrt.datasets.corpus import Corpus
from ggrt.formats.blocks import TensorType
from ggrt.quantizing.choosing import Overrides, TypeRule
from ggrt.quantizing.mixes import WRITTEN_TYPES, Mix
from ggrt.quantizing.request import Destination, Goal, QuantizeRequest

_MIXES = {**Mix.__members__, **{str(mix.file_type): mix for mix in Mix}}
_MIX_NAMES = ", ".join(mix.name for mix in Mix)
# llama-quantize has more types. Taken for OUT, one of them would turn THREADS into the number of a type.
_ANY_TYPE = re.compile(r"[IT]?Q\d_(?:\d|[A-Z_]{1,4})|(?:MX|NV)FP4(?:_MOE)?|COPY|\d+")
# Parameters that only a run over a text uses, and those that only a target does.
_FOR_MEASURING = {"context", "chunks", "parse_special", "memory"}
_FOR_TARGETS = {*_FOR_MEASURING, "files", "binary_files", "head_bits", "measurements"}


def _most_chunks(text: str) -> int:
    if not (chunks := values.integer(-1)(text)):
        raise ValueError("--chunks 0 leaves nothing to measure; use 1 or more, or -1 for all")
    return chunks if chunks > 0 else values.MAX_INTEGER


def _tensor_type(text: str) -> TensorType:
    """Read a type's name. One that ggrt does not make is accepted too, to keep a matrix that has it."""
    known = TensorType.__members__.get(text.upper())
    return known or TensorType[values.choice(*(kind.name for kind in WRITTEN_TYPES))(text)]


def _type_rule(text: str) -> list[TypeRule]:
    pattern, _, name = text.rpartition("=")
    if not pattern:
        raise ValueError(f"{text!r:.60} is not PATTERN=TYPE, such as attn_v=q8_0")
    try:
        return [TypeRule(re.compile(pattern, re.IGNORECASE), _tensor_type(name))]
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{text!r:.60} has a faulty regular expression: {error}") from None


request_options = option_group(
    "request",
    QuantizeRequest,
    value_option("--imatrix", read=Path, metavar="FILE", help="An importance matrix, in either format."),
    click.option("--pure", is_flag=True, help="Give every matrix the base type of TYPE."),
    click.option("--allow-requantize", is_flag=True, help="Take weights that are quantized already."),
    click.option("--dry-run", is_flag=True, help="Show each matrix's type and the size, and write no model."),
)

override_options = option_group(
    "overrides",
    Overrides,
    value_option(
        *("--output-tensor-type", "output_type"),
        read=_tensor_type,
        metavar="TYPE",
        help="The type of the output matrix, or of an embedding that serves as one.",
    ),
    value_option(
        *("--token-embedding-type", "embedding_type"),
        read=_tensor_type,
        metavar="TYPE",
        help="The type of the embedding.",
    ),
    repeated_option(
        *("--tensor-type", "rules"),
        read=_type_rule,
        metavar="PATTERN=TYPE",
        help="The type of the matrices that a regular expression finds. Of several, the first wins.",
    ),
    click.option(
        "--leave-output-tensor", "leave_output", is_flag=True, help="Copy the output matrix as it is."
    ),
)

goal_options = option_group(
    "goal",
    Goal,
    value_option(
        *("--bpw", "bits"),
        read=values.number(1, 32),
        help="In place of TYPE: the mix that loses least at this many bits a weight.",
    ),
    value_option("--size", read=values.size, metavar="SIZE", help="The same for a file size, such as 7GiB."),
    value_option(
        "--head-bits",
        read=values.choice(2, 3, 4, 5, 6, 8),
        help="Give the output matrix a type of 2, 3, 4, 5, 6 or 8 bits. By default, it is measured too.",
    ),
    value_option(
        "--measurements",
        read=Path,
        metavar="FILE",
        help="Keep the measurements here, and not in the cache. A finished file needs no -f.",
    ),
    value_option(
        *("-c", "--ctx-size", "context"),
        read=values.integer(0),
        default=512,
        help="Tokens in a chunk; 0 for what the model was trained on.",
    ),
    value_option(
        *("--chunks", "chunks"),
        read=_most_chunks,
        help="How many to measure, spread over the text; -1 for all. By default, 16,384 tokens' worth.",
    ),
    click.option(
        "--parse-special", is_flag=True, help="Read the spellings of control tokens as those tokens."
    ),
    value_option("--memory", read=values.size, metavar="SIZE", help="Measure within this much RAM."),
)


@click.command("quantize", cls=Command, epilog=f"TYPE is one of {_MIX_NAMES}.")
@click.argument("model", type=Path, metavar="IN")
@click.argument("words", nargs=-1, metavar="[OUT] [TYPE [THREADS]]")
@request_options
@override_options
@goal_options
@corpus_options
@value_option("-t", "--threads", read=values.integer(-1), help="CPU threads; -1 or 0 for one a core.")
def command(
    model: Path,
    words: tuple[str, ...],
    request: QuantizeRequest,
    overrides: Overrides,
    goal: Goal,
    corpus: Corpus,
    threads: int | None,
) -> None:
    """Quantize a model to a named type, or to the mix that loses least within a size."""
    at_most_one({"--bpw": goal.bits, "--size": goal.size, "--pure": request.pure or None})
    at_most_one(
        {
            "--output-tensor-type": overrides.output_type,
            "--leave-output-tensor": overrides.leave_output or None,
            "--head-bits": goal.head_bits,
        }
    )
    if goal.bits is None and goal.size is None:
        _refuse_idle(_FOR_TARGETS, "--bpw or --size")
        output, mix, trailing = _read_words(model, words)
        at_most_one({"THREADS": trailing, "-t": threads})
        from ggrt.cli.actions import quantizing

        quantizing.to_mix(model, output, mix, request, overrides, _threads(trailing or threads))
        return
    if len(words) != 1 or _is_type(words[0]):
        raise click.UsageError("--bpw and --size take the place of TYPE; give IN and OUT, and nothing else")
    if not corpus.paths:
        if not goal.measurements:
            raise click.UsageError("there is nothing to measure with; give a text with -f FILE")
        _refuse_idle(_FOR_MEASURING, "a text to measure with, from -f")
    from ggrt.cli.actions import quantizing

    quantizing.to_target(
        model, Destination(Path(words[0])), goal, corpus, request, overrides, _threads(threads)
    )


def _threads(given: int | None) -> int | None:
    return given if given and given > 0 else None


def _refuse_idle(names: set[str], needed: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} needs {needed}; give that too, or leave it out")


def _is_type(word: str) -> bool:
    return word.upper() in _MIXES or bool(_ANY_TYPE.fullmatch(word.upper()))


def _read_words(model: Path, words: tuple[str, ...]) -> tuple[Destination, Mix, int | None]:
    """Read OUT, TYPE and THREADS as llama-quantize does: a first word that is no type is the output."""
    output, rest = (Path(words[0]), words[1:]) if words and not _is_type(words[0]) else (None, words)
    if not rest:
        raise click.UsageError(
            f"no type that ggrt makes is named; give --bpw, or end with one of {_MIX_NAMES}"
        )
    if rest[0].upper() not in _MIXES:
        raise click.UsageError(f"{rest[0]!r:.60} is not a type that ggrt makes; choose one of {_MIX_NAMES}")
    try:
        (threads,) = map(values.integer(-1), rest[1:]) if rest[1:] else (None,)
    except ValueError:
        raise click.UsageError(
            f"only a number of threads can follow the type, not {' '.join(rest[1:])!r:.60}; give IN OUT TYPE"
        ) from None
    name, mix = rest[0].upper(), _MIXES[rest[0].upper()]
    if name.isdigit():  # llama-quantize takes a number for the alias, where there is one
        name = min((each for each in Mix.__members__ if Mix[each] is mix), key=len)
    return Destination(output or model.parent / f"ggml-model-{name}.gguf", output is not None), mix, threads
