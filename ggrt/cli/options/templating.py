"""The options of `main`, `chat` and `serve` that steer the chat template, and reasoning."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ggrt.chat.named_templates import FORMATS
from ggrt.cli.options import values
from ggrt.cli.options.parsing import at_most_one
from ggrt.cli.options.shared import optional_value_option, value_option
from ggrt.datasets.text import read_text
from ggrt.errors import InputError

if TYPE_CHECKING:
    from ggrt.chat.budget import Budget

_SWITCH = "enable_thinking"  # the variable by which templates ask for reasoning


@dataclass(frozen=True)
class Templating:
    chat_template: str | None
    chat_template_file: Path | None
    template_kwargs: dict[str, Any] | None
    reasoning: str
    reasoning_budget: int
    reasoning_budget_message: str | None
    reasoning_effort: str
    reasoning_format: str

    def __post_init__(self) -> None:
        at_most_one({"--chat-template": self.chat_template, "--chat-template-file": self.chat_template_file})
        if self.reasoning == "on" and (self.reasoning_budget == 0 or not self.reasons):
            raise click.UsageError("--reasoning on needs some budget and some effort; leave one flag out")
        if self.reasons is not None and self.template_variables.get(_SWITCH, self.reasons) != self.reasons:
            raise click.UsageError(f"--reasoning contradicts {_SWITCH} in --chat-template-kwargs; give one")

    @property
    def reasons(self) -> bool | None:
        return False if self.reasoning_effort == "none" else {"on": True, "off": False}.get(self.reasoning)

    @property
    def reasoning_apart(self) -> bool:
        return self.reasoning_format != "none"

    @property
    def budget(self) -> "Budget | None":
        from ggrt.chat.budget import Budget

        message = self.reasoning_budget_message or ""
        return Budget(self.reasoning_budget, message) if self.reasoning_budget >= 0 else None

    @property
    def template_variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {_SWITCH: False} if self.reasoning_budget == 0 else {}
        if self.reasoning_effort != "default":
            variables["reasoning_effort"] = self.reasoning_effort
        return variables | (self.template_kwargs or {})

    def read_template(self) -> str | None:
        if self.chat_template_file is None:
            return self.chat_template
        if not _is_jinja(source := read_filled(self.chat_template_file, "--chat-template-file")):
            raise InputError(f"{self.chat_template_file} holds no Jinja", "name a chat template")
        return source


def read_filled(path: Path, flag: str) -> str:
    if not (text := read_text(path)):
        raise InputError(f"{path} is empty", f"write something in it, or leave out {flag}")
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _template(text: str) -> str:
    if text not in FORMATS and not _is_jinja(text):
        raise ValueError(f"{text!r:.60} is neither Jinja nor one of {', '.join(FORMATS)}")
    return text


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(given := json.loads(text), dict):
            return given
    except (ValueError, RecursionError):
        pass
    raise ValueError(f'{text!r:.60} is not a JSON object, such as {{"{_SWITCH}": false}}')


template_options = (
    value_option(
        "--chat-template",
        read=_template,
        metavar="NAME|JINJA",
        help=f"Use this in place of the model's template. The names are {', '.join(FORMATS)}.",
    ),
    value_option("--chat-template-file", read=Path, metavar="FILE", help="Read the Jinja from a file."),
    value_option(
        *("--chat-template-kwargs", "template_kwargs"),
        read=_json_object,
        metavar="JSON",
        help="Variables for the template.",
    ),
    optional_value_option(
        *("-rea", "--reasoning"),
        choices=("on", "off", "auto"),
        bare="on",
        default="auto",
        help="Have the template ask for reasoning, or for none. auto asks for it, except under a grammar.",
    ),
    click.option(
        "--reasoning-effort", metavar="LEVEL", default="default", help="For the template, such as low."
    ),
    value_option(
        "--reasoning-budget",
        read=values.integer(-1),
        default=-1,
        help="End the reasoning after N tokens, and go on to the answer; -1 for no limit.",
    ),
    click.option("--reasoning-budget-message", metavar="TEXT", help="End such reasoning with this text."),
    value_option(
        "--reasoning-format",
        read=values.choice("auto", "deepseek", "none"),
        metavar="auto|deepseek|none",
        default="auto",
        help="none leaves reasoning in the reply's text. The others set it apart.",
    ),
)
