"""The user's TOML file of defaults. Its keys are flags, and each of its tables serves some commands."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import click

from ggrt.cli.options import llama_flags
from ggrt.cli.options.flags import Default, nearest, options_of, owners, remark_inert
from ggrt.cli.options.llama_flags import MEASURING, TALKING
from ggrt.datasets.text import read_text
from ggrt.errors import InputError

PATH_VARIABLE = "GGRT_CONFIG"
MAX_BYTES = 1 << 20

# Keys at the top are for generating. Only these, which describe the machine and the user, reach further.
_OF_THE_MACHINE = {"--threads", "--device", "--split-mode", "--tensor-split", "--main-gpu", "--fit-target"}
_OF_THE_USER = {"--hf-token", "--offline"}
_ON_HUB = {"--model": "--hf-repo", "--model-draft": "--hf-repo-draft"}  # which never look at a folder


def configuration_path() -> Path | None:
    """Return where the file is. GGRT_CONFIG names another, or if it is empty, none."""
    if (named := os.environ.get(PATH_VARIABLE)) is not None:
        return Path(named).absolute() if named else None
    import platformdirs

    path = platformdirs.user_config_path("ggrt", appauthor=False) / "config.toml"
    # With no home folder the path is relative, and would take a file from wherever ggrt is run.
    return path if path.is_absolute() else None


class _Table(NamedTuple):
    heading: str  # such as `[chat]`, or empty at the top
    commands: tuple[str, ...]  # whose flags its keys can be
    entries: Mapping[str, Any]


class Configuration:
    def __init__(self, commands: Mapping[str, click.Command]) -> None:
        """Read the file, and check all of it, so that a mistake shows at once, whichever command runs."""
        self.path = configuration_path()
        self._options = {name: options_of(command) for name, command in commands.items()}
        self._commands = commands
        top = self._parsed()
        presets = top.pop("presets", {})
        if not (isinstance(presets, dict) and all(isinstance(each, dict) for each in presets.values())):
            raise InputError(f"{self.path}: presets needs names", "put each one's keys under [presets.NAME]")
        if "plan" in top:
            raise InputError(f"{self.path}: [plan] has no use", "use the table of the command that it plans")
        takers = tuple(name for name, options in self._options.items() if "--preset" in options)
        self._presets = {name: _Table(f"[presets.{name}]", takers, keys) for name, keys in presets.items()}
        self._own = {
            name: _Table(f"[{name}]", (name,), top.pop(name))
            for name in commands
            if isinstance(top.get(name), dict)
        }
        self._top = _Table("", TALKING, top)
        with click.Context(click.Command(None)):  # which takes the remarks on keys that this run does not use
            for table in (self._top, *self._own.values(), *self._presets.values()):
                self._check(table)

    def layers(self, command: str, preset: str | None) -> Iterator[list[Default]]:
        """Yield what the preset, the command's own table and the top of the file give, in that order."""
        if preset is not None:
            if preset not in self._presets:
                known = [f"use one of {', '.join(self._presets)}"] if self._presets else []
                where = self.path or f"a file that {PATH_VARIABLE} names"
                raise InputError(
                    f"there is no preset {preset!r:.60}", *known, f"add [presets.{preset:.60}] to {where}"
                )
            yield list(self._defaults(self._presets[preset], command))
        if command in self._own:
            yield list(self._defaults(self._own[command], command))
        if command in TALKING:
            yield list(self._defaults(self._top, command))
            return
        reaching = _OF_THE_USER | (_OF_THE_MACHINE if command in MEASURING else set())
        entries = {
            key: value
            for key, value in self._top.entries.items()
            if (option := self._option(key, command)) and not reaching.isdisjoint(option.opts)
        }
        yield list(self._defaults(self._top._replace(entries=entries), command))

    def _parsed(self) -> dict[str, Any]:
        if self.path is None or not (PATH_VARIABLE in os.environ or os.path.lexists(self.path)):
            return {}
        if self.path.is_file() and self.path.stat().st_size > MAX_BYTES:
            raise InputError(
                f"{self.path} is over {MAX_BYTES >> 20} MiB", "keep long texts in files of their own"
            )
        text = read_text(self.path)
        try:
            return tomllib.loads(f"{text}\n")
        except (ValueError, RecursionError) as error:
            number = re.search(r"at line (\d+)", str(error))
            line = text.split("\n")[int(number[1]) - 1 :][:1] if number else []
            key = re.match(r"\s*([\w.-]{1,60})", "".join(line))  # and not its value, which may be a secret
            raise InputError(
                f"{self.path}: {f'{key[1]}: ' if key else ''}{error}",
                "write each key once, as key = 1.5, key = true or key = 'text'",
            ) from None

    def _check(self, table: _Table) -> None:
        keys: dict[str | None, str] = {}  # by the parameter that they set
        for key, value in table.entries.items():
            if not (options := self._takers(table, key)):
                if not any(_inert(key, command) for command in table.commands):
                    self._refuse_unknown(table, key, value)
            elif isinstance(value, dict) and key == "preset":
                self._refuse_unknown(table, key, value)
            elif options[0].is_eager or options[0].name in ("preset", "session"):
                self._refuse(table, key, "it is no setting", "give it on the command line")
            elif keys.setdefault(options[0].name, key) != key:
                self._refuse(table, key, f"{keys[options[0].name]} sets the same", "keep one of them")
            else:
                self._value(table, key, options[0])

    def _defaults(self, table: _Table, command: str) -> Iterator[Default]:
        for key in table.entries:
            assert self.path
            source = f"{self.path.name} {table.heading}".strip()
            if option := self._option(key, command):
                flag = next(flag for flag in _spellings(key) if flag in self._options[command])
                default = Default(flag, self._value(table, key, option), key, source)
                yield _anchored(default, option, self.path.parent)
            elif (inert := _inert(key, command)) and not self._takers(table, key):
                remark_inert(f"{key} in {source}", inert)

    def _option(self, key: str, command: str) -> click.Option | None:
        return next(filter(None, map(self._options[command].get, _spellings(key))), None)

    def _takers(self, table: _Table, key: str) -> list[click.Option]:
        return [option for command in table.commands if (option := self._option(key, command))]

    def _value(self, table: _Table, key: str, option: click.Option) -> tuple[str, ...] | bool:
        """Spell a value as it would follow its flag, and check it as the flag does."""
        value = table.entries[key]
        if option.is_flag:
            if not isinstance(value, bool):
                self._refuse(table, key, "it is a switch", "write true or false, without quotes")
            return value
        try:
            texts = _spelled(value, option)
            for text in texts:
                option.type.convert(text, None, None)
        except (ValueError, click.BadParameter) as error:
            self._refuse(table, key, str(error))
        return texts

    def _refuse_unknown(self, table: _Table, key: str, value: object) -> NoReturn:
        flag = _spellings(key)[0]
        if isinstance(value, dict):
            remedy = "a table at the top is a command's, such as [chat], or else [presets.NAME]"
        elif others := [name for name in owners(flag, self._commands) if name != "plan"]:
            remedy = f"put it under {' or '.join(f'[{name}]' for name in others)}"
        elif similar := nearest(flag, {each for name in table.commands for each in self._options[name]}):
            remedy = f"did you mean {similar.lstrip('-')}?"
        else:
            remedy = llama_flags.alternative(flag) or f"use a flag of `ggrt {table.commands[0]} --help`"
        self._refuse(table, key, "there is no such setting here", remedy)

    def _refuse(self, table: _Table, key: str, cause: str, *remedies: str) -> NoReturn:
        raise InputError(f"{self.path}: {f'{table.heading} {key:.60}'.strip()}: {cause}", *remedies)


def _spellings(key: str) -> tuple[str, str]:
    name = key.replace("_", "-").lstrip("-")
    return f"--{name}", f"-{name}"


def _inert(key: str, command: str) -> llama_flags.Inert | None:
    return next(filter(None, (llama_flags.inert(flag, command) for flag in _spellings(key))), None)


def _spelled(value: object, option: click.Option) -> tuple[str, ...]:
    """Return the texts that a value stands for. The flag's placeholder tells which kinds of value suit it."""
    placeholder = option.metavar or ""
    if isinstance(value, dict | list) and placeholder == "JSON":
        return (json.dumps(value, default=str),)
    if isinstance(value, bool) and "on|off" in placeholder:
        return ("on" if value else "off",)
    items = value if isinstance(value, list) else [value]
    if any(type(item) not in (str, int, float) for item in items):
        raise ValueError(f"it takes {placeholder}; write a number, or text in quotes")
    if any("\0" in str(item) for item in items):
        raise ValueError("it has a null character, which no flag can have")
    if option.multiple or not isinstance(value, list):
        return tuple(map(str, items))
    if not _lists(option):
        raise ValueError("it takes one value, and not a list")
    return ((";" if ";" in placeholder else ",").join(map(str, items)),)


def _lists(option: click.Option) -> bool:
    return "..." in (option.metavar or "")


def _anchored(default: Default, option: click.Option, folder: Path) -> Default:
    """Expand `~` in paths, and start the relative ones at the file's folder, and not at the working one."""
    placeholder = option.metavar or ""
    if isinstance(default.value, bool) or not placeholder.startswith("FILE"):
        return default
    if on_hub := next(filter(None, map(_ON_HUB.get, option.opts)), None):
        from ggrt.hub import is_hub_name

        if all(is_hub_name(text, folder) for text in default.value):
            return default._replace(flag=on_hub)

    def anchored(text: str) -> str:
        paths = text.split(",") if _lists(option) else [text]
        return ",".join(str(folder / os.path.expanduser(path)) for path in paths)  # noqa: PTH111  (it never raises)

    return default._replace(value=tuple(map(anchored, default.value)))
