"""Every example in the manual runs, on a tiny model and with stand-ins for the files that it names."""

import gzip
import json
import re
import shlex
import shutil
from pathlib import Path

import click
import pytest

from ggrt.cli.program import program
from tests.cli.scoring import TEXT
from tests.convert.checkpoints import random_weights, write_checkpoint
from tests.convert.test_adapter import draw_adapter, write_adapter
from tests.embedding.checkpoints import model_path
from tests.tiny.adapters import TinyAdapter
from tests.tiny.builder import TinyModel

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "models" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = TinyModel(context=2048)  # other tests compile its kernels too
PLANNED = TinyModel(context=2048, head_size=32)  # wide enough for a quantized cache

CHAT = [{"from": "human", "value": TEXT}, {"from": "gpt", "value": TEXT}]
DATASETS = {
    ".gz": gzip.compress(json.dumps({"text": TEXT * 3}).encode()),
    ".json": json.dumps([{"conversations": CHAT}]).encode(),
    ".csv": f'title,body\nRowers,"{TEXT * 3}"'.encode(),
}

OUTPUT_FLAGS = "-o", "--output", "--outfile"
IMATRIX_FLAGS = "--in-file", "--imatrix"
# These need a cluster, a GPU, many seconds of measuring, a pipe, or a signal to end them.
ONLY_PARSED = "serve", "--scheduler", "--bench", "--profile", "--bpw", "--size", "/dev/stdin"
ONLY_PARSED += ("--sample-text",)
ONLY_PARSED += "pull", "list", "rm"  # which would act on the user's own models


def blocks(page, *languages):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", page.read_text("utf-8"), re.M | re.S)
    return [(language, text) for language, text in found if language in languages]


def commands(page):
    """The arguments of each `ggrt` in a shell block, and the error that the page shows for it, if any."""
    for language, text in blocks(page, "sh", "console"):
        pattern = r"^\$ (.*)\n(error: .*)?" if language == "console" else r"^(.+)()"
        for line, error in re.findall(pattern, text.replace("\\\n", " "), re.M):
            arguments = None
            for word in [*shlex.split(line, comments=True), ";"]:
                if arguments is None:
                    arguments = [] if word.rpartition("/")[2] == "ggrt" else None
                elif word in (";", "&&", "|", "<", ">"):
                    yield arguments, error
                    arguments = None
                else:
                    arguments.append(word)


def parse(name, *arguments):
    subcommand = program.commands[name]
    subcommand.make_context(name, list(arguments), click.Context(program, info_name="ggrt"))


def provide(path, model=MODEL):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.name.endswith("-lora.gguf"):
            TinyAdapter(model).write(path)
        elif path.name == "tasks.jsonl":
            path.write_text(
                '{"question": "The rowers", "choices": ["ran", "sat"], "answer": 1}\n' * 2, "utf-8"
            )
        elif path.suffix == ".gguf":
            shutil.copy(model.path, path)
        else:
            path.write_text(
                "The rowers\n1\nran\nsat\nrow\nsang\n" if "hellaswag" in path.name else TEXT * 3, "utf-8"
            )


def provide_inputs(ggrt, name, *arguments):
    read_a_model = False
    for before, argument in zip((name, *arguments), arguments, strict=False):
        path = Path(argument)
        if before == "convert" and "--base" in arguments:
            write_adapter(path, draw_adapter(random_weights())[0])
        elif before in ("convert", "--base") and not argument.startswith("-"):
            write_checkpoint(path)
        elif before.startswith("--lora"):
            for file in re.findall(r"[\w-]+\.gguf", argument):
                provide(Path(file))
        elif before in IMATRIX_FLAGS:
            provide(Path("text.txt"))
            for file in (file for file in argument.split(",") if not Path(file).exists()):
                assert ggrt("imatrix", "-m", MODEL.path, "-f", "text.txt", "-o", file).status == 0
        elif before in OUTPUT_FLAGS or (name == "quantize" and read_a_model and path.suffix == ".gguf"):
            path.parent.mkdir(parents=True, exist_ok=True)
        elif before == "-f" and path.suffix in DATASETS:
            path.write_bytes(DATASETS[path.suffix])
        elif path.suffix in (".gguf", ".txt", ".raw", ".md", ".jsonl"):
            assert not path.is_absolute()
            provide(path, PLANNED if name == "plan" else MODEL)
            read_a_model |= path.suffix == ".gguf"


def fetched(name, progress):
    return model_path("cross-encoder") if name.startswith("cross-encoder/") else MODEL.path


@pytest.fixture(autouse=True)
def in_an_empty_folder_with_no_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GGRT_DATA", str(tmp_path))
    for user in ("ggrt.fetching", "ggrt.api.model"):
        monkeypatch.setattr(f"{user}.fetch_model", fetched)
    monkeypatch.setattr("ggrt.fetching._fetch_original", lambda *_: MODEL.path)
    monkeypatch.setattr("ggrt.conversion.fetch_checkpoint", lambda name, _: write_checkpoint(Path(name)))


def pages_with(examples):
    pages = [page for page in PAGES if list(examples(page))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


@pages_with(commands)
def test_commands(ggrt, page):
    for arguments, error in commands(page):
        if set(arguments) & set(ONLY_PARSED):
            parse(*arguments)
            continue
        provide_inputs(ggrt, *arguments)
        # Random weights might talk for ever.
        limit = ["-n", 8] if arguments[0] in ("main", "chat") and "-n" not in arguments else []
        result = ggrt(*arguments, *limit, stdin=b"Hello\n")
        if error:
            assert result.status and result.err.splitlines()[-1] == error
        else:
            assert result.status == 0, f"ggrt {shlex.join(arguments)}: {result.err}"


@pages_with(lambda page: blocks(page, "python"))
def test_python(page):
    """A page's blocks run as one program. Those that do not use the API are excerpts, and only compile."""
    source = "".join(text for _, text in blocks(page, "python"))
    code = compile(source, str(page), "exec")
    if "import ggrt" in source:
        for name in re.findall(
            r'(?:(?:Path|Model)\(|lora=\{|draft_model=|multiple_choice\(.+?, )"(.+?)"', source
        ):
            provide(Path(name))
        exec(code, {})


def test_no_example_is_missed():
    """As one would be in a block with another label."""
    for page in PAGES:
        fenced = "".join(page.read_text("utf-8").split("```")[1::2])
        assert len(re.findall(r"^ *(?:\$ )?ggrt ", fenced, re.M)) <= len(list(commands(page))), page
    assert any(arguments[0] == "perplexity" for arguments, _ in commands(ROOT / "README.md"))


def test_the_architecture_page_names_every_package_and_only_paths_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    packages = {
        path.stem for path in (ROOT / "ggrt").iterdir() if not path.name.startswith(("_", ".", "py."))
    }
    assert packages <= set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]+", page))))
    paths = re.findall(r"`(\w+/[\w/.]+)`", page)
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "ggrt" / path).exists())] == []
