"""The options of `serve`: where it listens, who may use it, and what requests get by default."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import click

from ggrt.cli.options import values
from ggrt.cli.options.parsing import option_group
from ggrt.cli.options.prompt import UNTIL_FULL
from ggrt.cli.options.shared import repeated_option, value_option
from ggrt.cli.options.templating import Templating, template_options
from ggrt.datasets.text import read_text
from ggrt.errors import InputError

_KEY = re.compile(r"[!-~]+( +[!-~]+)*")  # what a header can carry


@dataclass(frozen=True)
class Listening:
    host: str
    port: int
    prefix: str
    ssl_key_file: Path | None
    ssl_cert_file: Path | None
    keys: tuple[str, ...]
    key_file: Path | None
    origins: tuple[str, ...]
    hosts: tuple[str, ...]
    ignored_fields: tuple[str, ...]

    def __post_init__(self) -> None:
        if self.ssl_key_file and not self.ssl_cert_file:
            raise click.UsageError("--ssl-key-file needs a certificate; name it with --ssl-cert-file")

    def read_keys(self) -> tuple[str, ...]:
        """Return the keys that were given, and those of the file. An empty file is not taken for none."""
        if self.key_file is None:
            return self.keys
        lines = [line.strip() for line in read_text(self.key_file).splitlines()]
        keys = [line for line in lines if line and not line.startswith("#")]
        if not (keys and all(map(_KEY.fullmatch, keys))):
            raise InputError(f"{self.key_file} is not a list of keys", "write one on each line, in ASCII")
        return (*self.keys, *keys)


@dataclass(frozen=True)
class Replying(Templating):
    """The options of a server that writes text."""

    parallel: int
    cache_ram: int
    cache_prompt: bool
    predict: int
    reverse_prompts: tuple[str, ...]
    escape: bool
    special: bool

    @property
    def stops(self) -> tuple[str, ...]:
        texts = self.reverse_prompts
        return (
            tuple(os.fsdecode(values.unescape(os.fsencode(text))) for text in texts) if self.escape else texts
        )


def names(text: str) -> tuple[str, ...]:
    if not all(listed := tuple(name.strip() for name in text.split(","))):
        raise ValueError(f"{text!r:.60} is not a list of names, with commas between")
    return listed


def _keys(text: str) -> tuple[str, ...]:
    keys = tuple(key.strip() for key in text.split(","))
    if not all(map(_KEY.fullmatch, keys)):
        raise ValueError("a key is empty, or is not printable ASCII")
    return keys


def _origins(text: str) -> tuple[str, ...]:
    origins = tuple(origin.removesuffix("/").lower() for origin in names(text))
    for origin in origins:
        if not re.fullmatch(r"\*|localhost|null|[a-z][a-z0-9+.-]*://[^/*\s]*", origin):
            raise ValueError(f"{origin!r:.60} is not *, localhost or an origin such as https://example.com")
    return origins


def _prefix(text: str) -> str:
    if not re.fullmatch(r"(/[\w.~-]+)*/?", text, re.ASCII):
        raise ValueError(f"{text!r:.60} is not a path such as /llm")
    return text.removesuffix("/")


listening_options = option_group(
    "listening",
    Listening,
    click.option(
        "--host",
        metavar="ADDRESS",
        default="127.0.0.1",
        show_default=True,
        help="The address to listen on, or a Unix socket whose name ends in .sock.",
    ),
    value_option("--port", read=values.integer(0, 65535), default=8080, help="0 takes any that is free."),
    value_option(
        "--api-prefix", "prefix", read=_prefix, metavar="PATH", default="", help="Put this before routes."
    ),
    repeated_option(
        *("--api-key", "keys"),
        read=_keys,
        metavar="KEY,...",
        help="Ask requests for one of these keys. By default, those in LLAMA_API_KEY.",
    ),
    value_option(
        *("--api-key-file", "key_file"),
        read=Path,
        metavar="FILE",
        help="Read a key from each line.",
    ),
    value_option("--ssl-cert-file", read=Path, metavar="FILE", help="Serve HTTPS with this PEM certificate."),
    value_option("--ssl-key-file", read=Path, metavar="FILE", help="The certificate's private key."),
    repeated_option(
        *("--cors-origins", "origins"),
        read=_origins,
        metavar="ORIGIN,...",
        help="Let web pages from these origins use the server; localhost for any port there, or * for all.",
    ),
    repeated_option(
        *("--allowed-hosts", "hosts"),
        read=names,
        metavar="NAME,...",
        help="Public domain names that clients may reach the server by. * stands for any text.",
    ),
    repeated_option(
        *("--ignore-fields", "ignored_fields"),
        read=names,
        metavar="NAME,...",
        help="Ignore these unknown or unsupported fields of requests. * stands for any text.",
    ),
)

slot_options = (
    value_option(
        *("-np", "--parallel"),
        read=values.integer(-1, 1024),
        default=-1,
        help="How many replies run at once; -1 to let the model decide. Each may use the whole context.",
    ),
    value_option(
        *("-cram", "--cache-ram"),
        read=values.integer(-1),
        metavar="MiB",
        default=8192,
        help="The most spare RAM to take for earlier prompts; -1 for no limit.",
    ),
)
replying_options = option_group(
    "replying",
    Replying,
    *slot_options,
    click.option(
        "--cache-prompt/--no-cache-prompt", default=True, help="Reuse what prompts share. On by default."
    ),
    value_option(
        *("-n", "--predict", "--n-predict", "predict"),
        read=values.integer(UNTIL_FULL),
        default=-1,
        help="The most tokens in any reply; -1 for as many as fit.",
    ),
    click.option(
        *("-r", "--reverse-prompt", "reverse_prompts"),
        metavar="TEXT",
        multiple=True,
        help="A stop string for requests that give none. It can be repeated.",
    ),
    click.option(
        "-e", "--escape/--no-escape", default=True, help=r"Read \n and the like in flags. On by default."
    ),
    click.option("-sp", "--special", is_flag=True, help="Show control tokens in text completions."),
    *template_options,
)
