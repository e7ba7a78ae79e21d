"""`ggrt quantize`."""

import re
from dataclasses import fields, replace
from pathlib import Path

import click
from click.core import ParameterSource

from ggrt.cli.options import values
from ggrt.cli.options.jobs import corpus_options
from ggrt.cli.options.model import ModelSource, offline_option, token_option
from ggrt.cli.options.parsing import Command, at_most_one, option_group
from ggrt.cli.options.shared import gpu_options, repeated_option, value_option
from ggrt.formats.blocks import TensorType
from ggrt.quantizing.choosing import Overrides, TypeRule
from ggrt.quantizing.mixes import WRITTEN_TYPES, Mix
from ggrt.quantizing.request import ALL_CHUNKS, GOALS, Destination, Goal, QuantizeRequest, Target
from ggrt.runtime.devices import GpuSettings

_TYPE_NAMES = ", ".join([*(mix.name for mix in Mix), "COPY"])
# llama-quantize has more types. Taken for OUT, one of them would turn THREADS into the number of a type.
_ANY_TYPE = re.compile(r"[IT]?Q\d_(?:\d|[A-Z_]{1,4})|(?:MX|NV)FP4(?:_MOE)?|\d+")
# Parameters that only a run over a text uses, those that only a target does, and those that a copy does not.
_FOR_TEXT = {"context", "chunks", "memory", *(field.name for field in fields(GpuSettings))}
_FOR_TARGETS = {"head_bits", "measurements"}
_FOR_QUANTIZING = {
    *(
        "files",
        "binary_files",
        "sample_text",
        "imatrix",
        "pure",
        "output_type",
        "embedding_type",
        "type_rules",
    )
}


def _most_chunks(text: str) -> int:
    if not (chunks := values.integer(-1)(text)):
        raise ValueError("--chunks 0 leaves nothing to measure; use 1 or more, or -1 for all")
    return chunks if chunks > 0 else ALL_CHUNKS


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


def _split_size(text: str) -> int:
    """Read a size. As in llama.cpp, and in the hub's limit of 50G, a plain G is 1000³ bytes."""
    if not (size := values.size(text + "B" if text.upper().endswith(tuple("KMGT")) else text)):
        raise ValueError("a shard cannot be empty; give a size such as 50G")
    return size


def _bits(text: str) -> list[Target]:
    return [Target(bits=values.number(1, 32)(word)) for word in text.split(",")]


def _sizes(text: str) -> list[Target]:
    return [Target(size=values.size(word)) for word in text.split(",")]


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
        *("--tensor-type", "type_rules"),
        read=_type_rule,
        metavar="PATTERN=TYPE",
        help="The type of the matrices that a regular expression finds. Of several, the first wins.",
    ),
    click.option(
        "--leave-output-tensor", "leave_output", is_flag=True, help="Copy the output matrix as it is."
    ),
)

request_options = option_group(
    "request",
    QuantizeRequest,
    value_option("--imatrix", read=Path, metavar="FILE", help="An importance matrix, in either format."),
    click.option("--pure", is_flag=True, help="Give every matrix the base type of TYPE."),
    click.option("--allow-requantize", is_flag=True, help="Take weights that are quantized already."),
    click.option("--dry-run", is_flag=True, help="Show each matrix's type and the size, and write no model."),
    repeated_option(
        *("--override-kv", "keys"),
        read=values.overrides,
        metavar="KEY=TYPE:VALUE,...",
        help="Replace or add metadata in the new files. TYPE is int, float, bool or str.",
    ),
    click.option("--keep-split", is_flag=True, help="Write the same shards as IN has."),
    value_option(
        *("--split-max-size", "split_size"),
        read=_split_size,
        metavar="SIZE",
        help="Write shards of at most this size, such as 50G.",
    ),
    value_option("-t", "--threads", read=values.integer(-1), help="CPU threads; -1 or 0 for one a core."),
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
    click.option(
        "--sample-text/--no-sample-text",
        default=None,
        help="Calibrate on text that the model samples itself. By default, some joins that of -f.",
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
        help="How many to take, spread over the text; -1 for all. By default, 32,768 tokens' worth.",
    ),
    click.option(
        "--parse-special", is_flag=True, help="Read the spellings of control tokens as those tokens."
    ),
    value_option(
        "--memory", read=values.size, metavar="SIZE", help="Calibrate and measure within this much RAM."
    ),
)


@click.command("quantize", cls=Command, epilog=f"TYPE is one of {_TYPE_NAMES}.")
@click.argument("model", metavar="IN")
@click.argument("words", nargs=-1, metavar="[OUT] [TYPE,... [THREADS]]")
@repeated_option(
    *("--bpw", "bits"), read=_bits, metavar="N,...", help="Make the mix that loses least at N bits a weight."
)
@repeated_option(
    "--size", "sizes", read=_sizes, metavar="SIZE,...", help="The same for a size, such as 7GiB."
)
@override_options
@corpus_options
@gpu_options
@token_option
@offline_option
@request_options
def command(
    model: str,
    words: tuple[str, ...],
    bits: tuple[Target, ...],
    sizes: tuple[Target, ...],
    request: QuantizeRequest,
) -> None:
    """Quantize a model to named types, or to the mixes that lose least within some sizes.

    IN is a GGUF, or OWNER/NAME on the hub. For several quants, OUT is a folder.
    """
    output, names, trailing = _read_words(words, has_targets=bool(bits or sizes))
    goals = [*(GOALS[name] for name in names), *bits, *sizes]
    at_most_one({"THREADS": trailing, "-t": request.threads})
    _check_flags(goals, request)
    destination = _destination(model, output, names, goals)
    threads = max(trailing or request.threads or 0, 0) or None
    from ggrt.cli.actions import quantizing

    quantizing.run(model, destination, goals, replace(request, threads=threads))


def _check_flags(goals: list[Goal], request: QuantizeRequest) -> None:
    has_targets = any(isinstance(goal, Target) for goal in goals)
    at_most_one({"--bpw or --size": has_targets or None, "--pure": request.pure or None})
    at_most_one({"--keep-split": request.keep_split or None, "--split-max-size": request.split_size})
    at_most_one(
        {
            "--output-tensor-type": request.overrides.output_type,
            "--leave-output-tensor": request.overrides.leave_output or None,
            "--head-bits": request.head_bits,
        }
    )
    if not any(goals):
        _refuse_idle(_FOR_QUANTIZING, "a type other than COPY")
    if not has_targets:
        _refuse_idle(_FOR_TARGETS, "--bpw or --size")
    elif not (request.has_text or request.measurements):
        raise click.UsageError("there is nothing to measure with; give a text with -f FILE, or --sample-text")
    if not request.corpus.paths:
        _refuse_idle({"parse_special"}, "a text from -f")
    if not request.has_text:
        _refuse_idle(_FOR_TEXT, "a text, from -f or --sample-text")


def _refuse_idle(names: set[str], needed: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} needs {needed}; give that too, or leave it out")


def _is_type(word: str) -> bool:
    return word.upper() in GOALS or bool(_ANY_TYPE.fullmatch(word.upper()))


def _read_words(words: tuple[str, ...], *, has_targets: bool) -> tuple[str | None, list[str], int | None]:
    """Read OUT, the types and THREADS as llama-quantize does: a first word that is no type is the output."""
    has_output = bool(words) and not _is_type(words[0].split(",")[0])
    output, rest = (words[0], words[1:]) if has_output else (None, words)
    if not rest and not has_targets:
        raise click.UsageError(
            f"no type that ggrt makes is named; give --bpw, or end with one of {_TYPE_NAMES}"
        )
    names = rest[0].split(",") if rest else []
    if unknown := [name for name in names if name.upper() not in GOALS]:
        raise click.UsageError(
            f"{unknown[0]!r:.60} is not a type that ggrt makes; choose one of {_TYPE_NAMES}"
        )
    if has_targets and any(name.isdigit() for name in names):  # it is more likely to be meant as THREADS
        raise click.UsageError("beside --bpw or --size, give types by name, and threads with -t")
    try:
        (threads,) = map(values.integer(-1), rest[1:]) if rest[1:] else (None,)
    except ValueError:
        raise click.UsageError(
            f"only a number of threads can follow the type, not {' '.join(rest[1:])!r:.60}; "
            "give IN OUT TYPE, and join several types with commas"
        ) from None
    return output, [name.upper() for name in names], threads


def _destination(model: str, output: str | None, names: list[str], goals: list[Goal]) -> Destination:
    if output is not None:
        return Destination.of(output, several=len(goals) > 1)
    if ModelSource(model).is_on_hub:
        return Destination(Path(), is_folder=True)
    folder = Path(model).parent
    if len(goals) > 1 or not names:
        return Destination(folder, is_folder=True)
    name = names[0]
    if name.isdigit():  # llama-quantize takes a number for the alias, where there is one
        name = min((each for each in Mix.__members__ if Mix[each] is goals[0]), key=len)
    return Destination(folder / f"ggml-model-{name}.gguf", typed=False)
