"""The options of `main` and `chat` that say what to generate, and how to show it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import click

from ggrt.cli.options import values
from ggrt.cli.options.parsing import at_most_one, option_group
from ggrt.cli.options.shared import optional_value_option, value_option
from ggrt.cli.options.templating import Templating, read_filled, template_options

UNTIL_FULL = -2  # as -n


def _given(flags: Mapping[str, object]) -> list[str]:
    return [flag for flag, value in flags.items() if value is not None and value is not False]


@dataclass(frozen=True)
class Prompting:
    """The options that say what to generate from, and when to stop."""

    prompt: str | None
    prompt_files: tuple[Path, ...]
    predict: int
    reverse_prompts: tuple[str, ...]
    escape: bool | None  # None reads the escapes in flags, and takes files as written
    multiline: bool
    keep: int | None
    context_shift: bool | None
    prompt_cache: Path | None
    prompt_cache_all: bool
    prompt_cache_ro: bool

    def __post_init__(self) -> None:
        cache_flags = {"--prompt-cache-all": self.prompt_cache_all, "--prompt-cache-ro": self.prompt_cache_ro}
        at_most_one(dict.fromkeys(_given(cache_flags), True))
        if _given(cache_flags) and self.prompt_cache is None:
            raise click.UsageError(f"{_given(cache_flags)[0]} needs a file; name it with --prompt-cache")
        shifting = _given({"--keep": self.keep, "--context-shift": self.context_shift})
        fixed = _given(
            {"-n -2": self.predict == UNTIL_FULL, "--no-context-shift": self.context_shift is False}
        )
        at_most_one(dict.fromkeys(shifting[:1] + fixed[:1], True))

    @property
    def max_tokens(self) -> int | None:
        return self.predict if self.predict >= 0 else None

    @property
    def stops(self) -> list[str]:
        return [self.unescaped(text) for text in self.reverse_prompts if text]

    def kept_tokens(self, shifts_by_default: bool) -> int | None:
        """Return how many first tokens a context shift keeps, or None if the context is not to shift."""
        if self.predict == UNTIL_FULL or self.context_shift is False:
            return None
        if self.keep is not None:
            return self.keep
        return 0 if self.context_shift or shifts_by_default else None

    def read_prompt(self) -> list[str]:
        """Return the texts that make up the prompt: each file's, then that of -p."""
        texts = [self.read_file(path, "-f") for path in self.prompt_files]
        return [*texts, self.unescaped(self.prompt)] if self.prompt else texts

    def read_file(self, path: Path, flag: str) -> str:
        text = read_filled(path, flag)
        return self.unescaped(text) if self.escape else text

    def unescaped(self, text: str) -> str:
        if self.escape is False:
            return text
        return values.unescape(text.encode("utf-8", "surrogateescape")).decode("utf-8", "surrogateescape")


@dataclass(frozen=True)
class Chatting(Templating):
    """The options that only a conversation uses."""

    system_prompt: str | None
    system_prompt_file: Path | None
    single_turn: bool

    def __post_init__(self) -> None:
        at_most_one({"-sys": self.system_prompt, "-sysf": self.system_prompt_file})
        super().__post_init__()

    @property
    def flags(self) -> list[str]:
        """The flags of this group that were given."""
        return _given(
            {
                "-sys": self.system_prompt,
                "-sysf": self.system_prompt_file,
                "-st": self.single_turn,
                "--chat-template": self.chat_template,
                "--chat-template-file": self.chat_template_file,
                "--chat-template-kwargs": self.template_kwargs,
                "--reasoning": self.reasoning != "auto",
                "--reasoning-effort": self.reasoning_effort != "default",
                "--reasoning-budget": self.reasoning_budget >= 0,
            }
        )

    def read_system_prompt(self, prompting: Prompting) -> str | None:
        if self.system_prompt_file is not None:
            return prompting.read_file(self.system_prompt_file, "-sysf")
        return None if self.system_prompt is None else prompting.unescaped(self.system_prompt)


@dataclass(frozen=True)
class Interaction:
    """The options for taking turns with the model in one text."""

    interactive: bool = False
    interactive_first: bool = False
    in_prefix: str | None = None
    in_suffix: str | None = None
    in_prefix_bos: bool = False

    @property
    def framing_flags(self) -> list[str]:
        """The flags that were given, of those that do a template's job."""
        return _given(
            {
                "--in-prefix": self.in_prefix,
                "--in-suffix": self.in_suffix,
                "--in-prefix-bos": self.in_prefix_bos,
            }
        )

    @property
    def flags(self) -> list[str]:
        return _given({"-i": self.interactive, "-if": self.interactive_first}) + self.framing_flags

    @property
    def wanted(self) -> bool:
        return bool(self.flags)


@dataclass(frozen=True)
class Showing:
    display_prompt: bool
    color: str
    markdown: bool
    show_probs: bool
    special: bool
    verbose_prompt: bool
    simple_io: bool
    perf: bool


_SWITCH = "on", "off", "auto"

prompting_options = option_group(
    "prompting",
    Prompting,
    click.option("-p", "--prompt", metavar="TEXT", help="The text to continue, or a chat's first message."),
    value_option(
        *("-f", "--file", "prompt_files"),
        read=Path,
        metavar="FILE",
        multiple=True,
        help="Put a file's text in the prompt, before that of -p. It can be repeated.",
    ),
    value_option(
        *("-n", "--predict", "--n-predict", "predict"),
        read=values.integer(UNTIL_FULL),
        default=-1,
        help="The most tokens to generate in each turn; -1 for no limit, and -2 until the context is full.",
    ),
    click.option(
        *("-r", "--reverse-prompt", "reverse_prompts"),
        metavar="TEXT",
        multiple=True,
        help="End the model's turn when it writes this. It can be repeated.",
    ),
    click.option(
        "-e",
        "--escape/--no-escape",
        default=None,
        help=r"Read \n, \t, \xHH and the like in files too, or nowhere. By default only flags have escapes.",
    ),
    click.option(
        *("-mli", "--multiline-input", "multiline"),
        is_flag=True,
        help=r"Enter starts a new line, and a final \ sends the text.",
    ),
    click.option(
        "--context-shift/--no-context-shift",
        default=None,
        help="Drop the oldest text when the context is full. On by default if you take turns with the model.",
    ),
    value_option(
        "--keep", read=values.integer(-1), help="Shift, but keep N tokens of the prompt; -1 for all of it."
    ),
    value_option(
        "--prompt-cache", read=Path, metavar="FILE", help="Keep the prompt's work for the next run."
    ),
    click.option("--prompt-cache-all", is_flag=True, help="Keep the work on all later text there too."),
    click.option("--prompt-cache-ro", is_flag=True, help="Use the prompt cache, but never write it."),
)

chatting_options = option_group(
    "chatting",
    Chatting,
    click.option("-sys", "--system-prompt", metavar="TEXT", help="A chat's system message."),
    value_option("-sysf", "--system-prompt-file", read=Path, metavar="FILE", help="Read it from a file."),
    click.option("-st", "--single-turn", is_flag=True, help="End the chat after one reply."),
    *template_options,
)

interaction_options = option_group(
    "interaction",
    Interaction,
    click.option("-i", "--interactive", is_flag=True, help="Take turns with the model."),
    click.option("-if", "--interactive-first", is_flag=True, help="Take turns, and take the first."),
    click.option("--in-prefix", metavar="TEXT", help="Put this before what you type, and use no template."),
    click.option("--in-suffix", metavar="TEXT", help="Put this after what you type, and use no template."),
    click.option("--in-prefix-bos", is_flag=True, help="Put BOS before the prefix."),
)

showing_options = option_group(
    "showing",
    Showing,
    click.option(
        "--display-prompt/--no-display-prompt", default=True, help="Show the prompt. On by default."
    ),
    optional_value_option(
        *("-co", "--color"),
        choices=_SWITCH,
        bare="on",
        default="auto",
        help="Colour the prompt, your text and reasoning; auto does on a terminal, unless NO_COLOR is set.",
    ),
    click.option(
        "--markdown/--plain",
        default=True,
        help="On a terminal, show a chat's replies as wrapped Markdown (the default), or leave them plain.",
    ),
    click.option("--show-probs", is_flag=True, help="Colour each token by how likely the model found it."),
    click.option("-sp", "--special", is_flag=True, help="Show control tokens."),
    click.option("--verbose-prompt", is_flag=True, help="List the tokens of prompts."),
    click.option("--simple-io", is_flag=True, help="Read plain lines from the terminal, with no editor."),
    click.option("--perf/--no-perf", default=True, help="End with the timings. On by default."),
    click.option("--log-disable", is_flag=True, help="Show no notes, warnings or timings."),
)
