"""What becomes of llama.cpp's flags that ggrt does not declare."""

import fnmatch
import re
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from ggrt.cli.options import llama_flags
from ggrt.cli.options.flags import options_of
from ggrt.cli.options.variables import VARIABLES
from ggrt.cli.program import program
from tests.outside import llama_cpp
from tests.tiny.builder import TinyModel

FLAG = r"(?<![\w-])--?[A-Za-z][\w-]*"
DECLARED = {
    flag
    for command in program.commands.values()
    for p in command.params
    for flag in p.opts + p.secondary_opts
}


PROGRAMS = [
    *[("completion", "main"), ("cli", "chat"), ("server", "serve"), ("embedding", "embed")],
    *[(name, name) for name in ("perplexity", "imatrix", "bench", "tokenize", "quantize")],
]
# The flags that may stop a run. Each asks for another result, or is itself the whole of a run.
REFUSED = """
    --usage --version --license --completion-bash --cache-list
    --model-url --docker-repo --shard --*-default --fim-* --hf-*-v --model-vocoder --tts-* --audio --media-*
    --yarn-* --grp-attn-* --control-vector* --lora-init-without-apply --adaptive-* --attention --nextn
    --no-jinja --skip-chat-parsing --no-prefill-assistant --*reasoning-preserve --spm-infill --spec-synth-*
    --binary-file --context-shift --kv-unified-per-slot --log-prompts-dir -pg -oe -embd
    --path --reuse-port --cors-* --*ui-mcp-* --tools* --allow-unauthenticated-tools --mcp-* --agent
    --connect* --models-* --include-weights --exclude-weights --tensor-type-file --prune-layers --keep-split
    --spec-ngram-size-? --spec-ngram-min-hits
"""  # llama.cpp refuses the last line too
REFUSED_IN_MEASURING = (
    "--prompt --escape --verbose-prompt --logit-bias --grammar* --json-schema* --model-draft"
)


class Entry(NamedTuple):
    flags: list[str]
    takes_value: bool
    variable: str | None


@cache
def help_of(binary):
    finished = subprocess.run([llama_cpp(f"llama-{binary}"), "--help"], capture_output=True, text=True)
    entries = []
    for text in re.split(r"\n(?= {0,4}--?[A-Za-z])", finished.stdout + finished.stderr)[1:]:
        head, value = re.match(rf" *((?:{FLAG}(?:, *| (?=-)))*{FLAG})( \S)?", text).groups()
        variable = re.search(r"\(env: (LLAMA_\w+)\)", text)
        entries.append(Entry(re.findall(FLAG, head), bool(value), variable and variable[1]))
    return entries


@pytest.mark.parametrize(("binary", "name"), PROGRAMS)
def test_only_a_flag_that_changes_a_result_stops_a_run_and_it_gets_a_remedy(ggrt, binary, name):
    ours, entries = {"-h", "--help", *options_of(program.commands[name])}, help_of(binary)
    assert sum(entry.flags[0] in ours for entry in entries) > 5
    refused = (REFUSED + REFUSED_IN_MEASURING * (name in llama_flags.MEASURING)).split()
    for entry in entries:
        for flag in set(entry.flags) - ours:
            if inert := llama_flags.inert(flag, name):
                assert inert.can_stand_alone or entry.takes_value, flag
                continue
            assert any(fnmatch.filter(entry.flags, pattern) for pattern in refused), flag
            message = ggrt(name, flag).refusal(2)
            assert f"ggrt {name} has no flag {flag};" in message
            assert not re.search("did you mean|; see `", message), message


@pytest.mark.parametrize(("binary", "name"), PROGRAMS)
def test_each_variable_of_llama_cpp_stands_for_its_flag(binary, name):
    command = program.commands[name]
    for entry in help_of(binary):
        if entry.variable:
            variable = VARIABLES[entry.variable]
            assert variable.flag in entry.flags
            assert variable.is_switch != entry.takes_value, entry
            changes_nothing = variable.flag not in options_of(command) and llama_flags.inert(
                variable.flag, name
            )
            assert name in variable.commands or changes_nothing, entry


def test_the_flags_that_remedies_name_exist():
    advice = [*llama_flags.ALTERNATIVES.values(), *(entry.reason for entry in llama_flags.INERT)]
    assert set(re.findall(FLAG, " ".join(advice))) - DECLARED == {"--help", "--version"}


def test_the_manual_lists_each_kind_of_inert_flag():
    listed = re.findall(FLAG, (Path(__file__).parents[2] / "docs/llama-cpp.md").read_text())
    assert not [entry.flags for entry in llama_flags.INERT if set(entry.flags.split()).isdisjoint(listed)]


def test_a_split_by_rows_runs_as_one_by_layers_and_says_so(ggrt):
    plan = "plan", "-m", TinyModel().path, "--vram", "1GiB,1GiB", "--json"
    by_rows = ggrt(*plan, "-sm", "row", "--ram", "1GiB")
    assert by_rows.out == ggrt(*plan, "-sm", "layer", "--ram", "1GiB").out
    assert "-sm row runs as -sm layer" in by_rows.err


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has classes of priority")
def test_a_priority_is_set_if_the_user_may(ggrt, monkeypatch):
    asked = []

    def nice(_, value):
        asked.append(value)
        if value < 0:
            raise psutil.AccessDenied

    monkeypatch.setattr(psutil.Process, "nice", nice)
    results = [ggrt("plan", "-m", TinyModel().path, "--prio", level) for level in (0, -1, 2)]
    assert asked == [5, -10]
    assert [(each.status, "may not raise" in each.err) for each in results] == [
        (0, False),
        (0, False),
        (0, True),
    ]


def test_inert_flags_change_no_text_and_say_so_once(ggrt):
    plain = ["main", "-m", TinyModel().path, "-no-cnv", "-p", "a", "-n", 8, "-s", 1]
    inert = shlex.split("-fa on --jinja --no_warmup -tb -1 --fit=on -np 4 -dt 0.1 -fa")
    result = ggrt(*plain, *inert)
    assert result.out == ggrt(*plain).out
    noted = re.findall(r"^(\S+) changes nothing here: ", result.err, re.MULTILINE)
    assert noted == ["-fa", "--jinja", "--no_warmup", "-tb", "--fit", "-np", "-dt"]
    assert ggrt(*plain, *inert, "--dry-base", 2, "--log-disable").err == ""


@pytest.mark.parametrize(
    "line",
    [
        "bench -fa 0,1 -dio 0 -m absent.gguf",
        "plan -fa -m absent.gguf",
        f"perplexity -s 1 -fa auto -m absent.gguf -f {__file__}",
        f"compare -fa absent.gguf other.gguf -f {__file__}",
    ],
)
def test_an_inert_flag_takes_only_its_own_value(ggrt, line):
    assert "absent.gguf: No such file" in ggrt(*shlex.split(line)).refusal(1)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("main --flash-attn=maybe", "'maybe' is not one of on, off"),
        ("main -tb many", "not a whole number"),
        ("main -tb", "-tb needs a value"),
        ("main --lora-base a.gguf", "no flag --lora-base; --lora works"),
        ("chat --yarn-beta-fast=1", "no flag --yarn-beta-fast; YaRN takes only"),
        ("main --memory_f32", "no flag --memory_f32; use -ctk f32"),
        ("perplexity --grammar a", "no flag --grammar; it is for `ggrt main|chat|serve`"),
        ("tokenize --jinja", "no flag --jinja; it is for `ggrt main|chat|serve`"),
        ("-fa main", "ggrt has no flag -fa; it is for `ggrt main|"),
    ],
)
def test_a_refusal_is_one_line_with_the_alternative(ggrt, line, cause):
    result = ggrt(*shlex.split(line))
    assert cause in result.refusal(2)
    assert result.err.count("\n") == 1
