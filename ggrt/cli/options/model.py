"""The ways to name a model: a path or a name on the hub, after a flag or by itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

from ggrt.cli import terminal
from ggrt.cli.options.defaults import source_of
from ggrt.cli.options.parsing import at_most_one, option_group


@dataclass(frozen=True)
class ModelSource:
    model_path: str | None = None  # or a name on the hub
    hub_name: str | None = None
    hub_file: str | None = None
    model: str | None = None  # as `model_path`, with no flag before it

    def __post_init__(self) -> None:
        path = None if self._file_in_repository == self.model_path else self.model_path
        at_most_one({f"{self.model!r:.80}": self.model, "-m": path, "-hf": self.hub_name})
        if self.hub_file is not None and self.hub_name is None:
            raise click.UsageError("--hf-file names a file of a repository; give that with -hf OWNER/NAME")

    @property
    def _file_in_repository(self) -> str | None:
        """The file of --hf-file. Older model cards give it with -m, which then has no folder."""
        if self.hub_name is None or self.hub_file is not None:
            return self.hub_file
        path = self.model_path or ""
        return path if path.endswith(".gguf") and Path(path).name == path else None

    @property
    def name(self) -> str | None:
        """The model as the user named it, if they did."""
        if self.hub_name is not None and self._file_in_repository is not None:
            from ggrt.hub import ModelRequest

            return f"{ModelRequest.parse(self.hub_name).repository}:{self._file_in_repository}"
        return next((each for each in (self.model, self.model_path, self.hub_name) if each is not None), None)

    @property
    def is_on_hub(self) -> bool:
        from ggrt.hub import is_hub_name

        return self.hub_name is not None or is_hub_name(self.name or "")

    @property
    def name_anywhere(self) -> str:
        """A name that leads to the same model from any folder."""
        return self.name if self.name and self.is_on_hub else str(self.locate().absolute())

    def locate(self, *, original: bool = False) -> Path:
        """Return the model's file, fetching it first if need be. With `original`, no quant means floats."""
        if self.name is None:
            raise click.UsageError("no model is named; give -m FILE or -hf OWNER/NAME")
        if not self.is_on_hub:
            return Path(self.name)
        from ggrt.fetching import fetch_model, fetch_unquantized

        with terminal.progress() as progress:
            return (fetch_unquantized if original else fetch_model)(self.name, progress)


def locate(name: str) -> Path:
    """Return the file that a path or a name on the hub stands for, fetching it first if need be."""
    return ModelSource(name).locate()


@contextmanager
def _offline() -> Iterator[None]:
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def _go_offline(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        ctx.with_resource(_offline())


def _use_token(_: click.Context, parameter: click.Parameter, token: str | None) -> None:
    is_typed = source_of(str(parameter.name)) == "flag"
    if token and (is_typed or not os.environ.get("HF_TOKEN")):  # the variable overrides the file of defaults
        if not (token.isascii() and token.isprintable()):  # an HTTP library's complaint would quote it
            raise click.BadParameter("it has characters that no token has")
        os.environ["HF_TOKEN"] = token


token_option = click.option(
    *("-hft", "--hf-token"),
    metavar="TOKEN",
    expose_value=False,
    callback=_use_token,
    help="The token for a gated or private repository. HF_TOKEN keeps it off the command line.",
)
offline_option = click.option(
    "--offline", is_flag=True, expose_value=False, callback=_go_offline, help="Use no network."
)

model_options = option_group(
    "source",
    ModelSource,
    click.argument("model", required=False),
    click.option(
        *("-m", "--model", "model_path"),
        metavar="FILE|NAME",
        help="A GGUF file, or OWNER/NAME[:QUANT] on the Hugging Face hub. The -m may be left out.",
    ),
    click.option(
        *("-hf", "-hfr", "--hf-repo", "hub_name"),
        metavar="REPO[:QUANT]",
        help="A model on the hub. It is fetched, and converted if need be, once.",
    ),
    click.option(
        "-hff", "--hf-file", "hub_file", metavar="NAME", help="The file of -hf's repository to use."
    ),
    token_option,
    offline_option,
)
