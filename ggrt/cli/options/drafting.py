"""The flags of speculative decoding."""

from dataclasses import dataclass, replace

import click

from ggrt.cli import terminal
from ggrt.cli.options import values
from ggrt.cli.options.model import ModelSource
from ggrt.cli.options.parsing import at_most_one, option_group
from ggrt.cli.options.shared import repeated_option, value_option
from ggrt.runtime.settings import SPEC_TYPES, Drafting, Settings

# llama.cpp's drafts from a trained head, whose file then comes as the draft model.
_TRAINED_HEADS = "draft-eagle3", "draft-dflash", "draft-dflash2", "draft-dspark", "draft-lilicorr"


@dataclass(frozen=True)
class DraftFlags:
    spec_types: tuple[str, ...] = ()
    spec_default: bool = False
    draft_path: str | None = None
    draft_name: str | None = None
    draft_tokens: int = Drafting.length

    def __post_init__(self) -> None:
        at_most_one({"-md": self.draft_path, "-hfd": self.draft_name})

    def applied(self, settings: Settings) -> Settings:
        """Add the flags to the settings, fetching the draft model first if need be."""
        source = ModelSource(self.draft_path, self.draft_name)
        types = self.spec_types + ("ngram-mod",) * self.spec_default
        if heads := [name for name in types if name in _TRAINED_HEADS]:
            terminal.warning(f"running without {heads[0]} and its draft model: ggrt has no such drafts")
            source, types = ModelSource(), tuple(name for name in types if name not in heads)
        path = None if source.name is None else source.locate()
        return replace(settings, drafting=Drafting(types, path, self.draft_tokens))


drafting_options = option_group(
    "drafts",
    DraftFlags,
    repeated_option(
        *("--spec-type", "spec_types"),
        read=values.listed(values.choice(*SPEC_TYPES, *_TRAINED_HEADS)),
        metavar="TYPE,...",
        help="Where drafts come from: none, ngram-mod, draft-simple (-md) or draft-mtp. "
        "By default n-grams, unless a GPU is in use.",
    ),
    click.option("--spec-default", is_flag=True, help="Draft from n-grams, also on a GPU."),
    value_option(
        *("-md", "--spec-draft-model", "--model-draft", "draft_path"),
        read=str,
        metavar="FILE|NAME",
        help="A smaller model with the same vocabulary, to draft tokens.",
    ),
    click.option(
        *("-hfd", "-hfrd", "--spec-draft-hf", "--hf-repo-draft", "draft_name"),
        metavar="REPO[:QUANT]",
        help="A draft model on the Hugging Face hub.",
    ),
    value_option(
        *("--spec-draft-n-max", "--draft-max", "--draft", "--draft-n", "draft_tokens"),
        read=values.integer(0),
        default=Drafting.length,
        help="The most tokens in a draft, up to 31. Its length adapts below that.",
    ),
)
