"""`ggrt perplexity`."""

from dataclasses import dataclass, replace
from pathlib import Path

import click
from click.core import ParameterSource

from ggrt.cli.options import values
from ggrt.cli.options.jobs import corpus_options, job_options
from ggrt.cli.options.model import ModelSource, model_options
from ggrt.cli.options.parsing import Command, Decorator, at_most_one, option_group
from ggrt.cli.options.shared import value_option
from ggrt.datasets.corpus import Corpus
from ggrt.runtime.settings import Settings

HELLASWAG_TASKS = 400


def _most_chunks(text: str) -> int | None:
    if not (chunks := values.integer(-1)(text)):
        raise ValueError("--chunks 0 leaves nothing to score; use 1 or more, or -1 for all")
    return chunks if chunks > 0 else None


chunks_option: Decorator = value_option(
    "--chunks", "chunks", read=_most_chunks, help="The most chunks to score; -1, the default, for all."
)
assistant_option: Decorator = click.option(
    "--assistant-only", is_flag=True, help="Score only the assistant's turns, with each chat as a chunk."
)


def chose_context() -> bool:
    return click.get_current_context().get_parameter_source("context") != ParameterSource.DEFAULT


def for_whole_chats(settings: Settings) -> Settings:
    """Let a chat be as long as the model was trained on, unless -c says otherwise."""
    return settings if chose_context() else replace(settings, context=0)


@dataclass(frozen=True)
class Mode:
    """What to measure. Flags that the chosen measurement would not use are refused."""

    chunks: int | None
    assistant_only: bool
    stride: int
    output_type: int
    logits: Path | None
    divergence: bool
    overwrite: bool
    hellaswag: bool
    hellaswag_tasks: int | None
    winogrande: bool
    winogrande_tasks: int | None
    multiple_choice: bool
    multiple_choice_tasks: int | None

    def __post_init__(self) -> None:
        suites = {f"--{name}": chosen or None for name, (chosen, _) in self._suites.items()}
        at_most_one({**suites, "--chunks": self.chunks})
        kinds = {**suites, "--assistant-only": self.assistant_only or None}
        at_most_one({**kinds, "--ppl-stride": self.stride or None, "--kl-divergence-base": self.logits})
        divergence = {"--kl-divergence": self.divergence or None}
        at_most_one({**kinds, **divergence, "--ppl-output-type": self.output_type or None})
        at_most_one({**divergence, "--overwrite": self.overwrite or None})
        for flag, given in (("--kl-divergence", self.divergence), ("--overwrite", self.overwrite)):
            if given and self.logits is None:
                raise click.UsageError(f"{flag} needs a file of logits; name it with --kl-divergence-base")
        for name, (chosen, count) in self._suites.items():
            if count is not None and not chosen:
                raise click.UsageError(f"--{name}-tasks counts the tasks of --{name}; give that too")

    @property
    def suite(self) -> str | None:
        return next((name for name, (chosen, _) in self._suites.items() if chosen), None)

    @property
    def most_tasks(self) -> int | None:
        if self.hellaswag and self.hellaswag_tasks is None:
            return HELLASWAG_TASKS
        return self.hellaswag_tasks or self.winogrande_tasks or self.multiple_choice_tasks or None

    @property
    def _suites(self) -> dict[str, tuple[bool, int | None]]:
        return {
            "hellaswag": (self.hellaswag, self.hellaswag_tasks),
            "winogrande": (self.winogrande, self.winogrande_tasks),
            "multiple-choice": (self.multiple_choice, self.multiple_choice_tasks),
        }


def _suite_options(name: str, content: str, default: str) -> list[Decorator]:
    return [
        click.option(f"--{name}", is_flag=True, help=f"Score the {content} in the file."),
        value_option(
            f"--{name}-tasks",
            read=values.integer(0),
            help=f"How many to take; 0 for all. By default, {default}.",
        ),
    ]


multiple_choice_options = _suite_options(
    "multiple-choice", "JSON Lines or binary multiple-choice tasks", "all"
)

mode_options = option_group(
    "mode",
    Mode,
    chunks_option,
    assistant_option,
    value_option(
        *("--ppl-stride", "stride"),
        read=values.integer(0),
        default=0,
        help="Slide a window by N tokens, and score the N that it adds; 0 for separate chunks.",
    ),
    value_option(
        *("--ppl-output-type", "output_type"),
        read=values.integer(0, 1),
        metavar="0|1",
        default=0,
        help="Print the running figures on one line (0), or on a line each (1).",
    ),
    value_option(
        *("--kl-divergence-base", "--save-all-logits", "logits"),
        read=Path,
        metavar="FILE",
        help="Write this model's logits to the file, or read a base model's with --kl-divergence.",
    ),
    click.option(
        "--kl-divergence", "divergence", is_flag=True, help="Measure this model against the base's logits."
    ),
    click.option("--overwrite", is_flag=True, help="Replace a file of logits that exists."),
    *_suite_options("hellaswag", "HellaSwag tasks", str(HELLASWAG_TASKS)),
    *_suite_options("winogrande", "Winogrande tasks", "all"),
    *multiple_choice_options,
)


@click.command("perplexity", cls=Command)
@model_options
@corpus_options
@mode_options
@job_options
def command(source: ModelSource, corpus: Corpus, mode: Mode, settings: Settings, as_json: bool) -> None:
    """Measure how well a model predicts a text, a base model or the answers to tasks, as llama.cpp does."""
    if not (corpus.paths or mode.divergence):
        raise click.UsageError("there is nothing to score; give -f FILE")
    at_most_one({f"--{mode.suite}": mode.suite, "--column": corpus.column})
    at_most_one({"--json": as_json or None, "--ppl-output-type": mode.output_type or None})
    from ggrt.cli.actions import scoring

    if mode.suite:
        from ggrt.evaluate.tasks import SUITES

        suite = SUITES[mode.suite]
        tasks = suite.tasks(corpus.paths, mode.most_tasks)
        scoring.Scoring(source.locate(), settings, as_json).tasks(suite, tasks)
        return
    _ = corpus.documents  # a bad file is reported before a model is fetched
    settings = for_whole_chats(settings) if mode.assistant_only else settings
    run = scoring.Scoring(source.locate(), settings, as_json)
    if mode.assistant_only:
        run.replies(corpus, mode.chunks)
    elif mode.divergence:
        assert mode.logits is not None
        run.divergence(mode.logits, corpus, mode.chunks, chose_context())
    elif mode.logits:
        run.base_logits(corpus, mode.chunks, mode.output_type, mode.logits, mode.overwrite)
    else:
        run.perplexity(corpus, mode.chunks, mode.output_type, mode.stride)
