"""The keys under `general.`: from the model card, as in llama.cpp's converter, and from --metadata."""

import json

import gguf
import pytest

from ggrt.formats.gguf_file import read_gguf
from tests.cli.conftest import ggrt  # noqa: F401
from tests.convert.checkpoints import write_checkpoint

CARD = b"""---
license: [mit, other]
license_link: https://example.org/licence
language:
- en
- no
base_model:
- meta-llama/Llama-3.2-1B
- {name: Another, author: Ada}
datasets: owner/some-data-v2
tags: [chat]
pipeline_tag: text-generation
model-index: [{name: x, results: [{metrics: [{value: 1}]}]}]
---
# Tiny
"""
_IN_EVERY_FILE = "general.architecture", "general.type", "general.file_type", "general.quantization_version"


@pytest.fixture
def convert(ggrt, tmp_path):  # noqa: F811
    def run(card, *flags, config=(), name="tiny-0.1M-chat-v2"):
        run.folder = write_checkpoint(tmp_path / name, config, files={"README.md": card})
        run.result = ggrt("convert", run.folder, "-o", tmp_path / "out.gguf", *flags)
        keys = read_gguf(tmp_path / "out.gguf").metadata if run.result.status == 0 else {}
        return {key: keys[key] for key in keys if key.startswith("general.") and key not in _IN_EVERY_FILE}

    return run


@pytest.mark.parametrize("config", [{}, {"_name_or_path": "some-lab/Parent-0.1M-Instruct"}])
def test_the_keys_are_those_of_the_gguf_package(convert, tmp_path, config):
    stated = {
        "general.author": "Bo",
        "general.tags": ["a"],
        "general.source.url": "u",
        "general.sampling.top_k": 7,
    }
    (tmp_path / "m.json").write_text(json.dumps(stated))
    for path, name in [(None, None), (tmp_path / "m.json", "Mine")]:
        ours = convert(CARD, *(["--metadata", path, "--model-name", name] if path else []), config=config)
        writer = gguf.GGUFWriter(None, "llama")
        gguf.Metadata.load(path, convert.folder, name, 98_000).set_gguf_meta_model(writer)
        theirs = {key: entry.value for key, entry in writer.kv_data[0].items() if key not in _IN_EVERY_FILE}
        assert ours == theirs and ours["general.languages"] == ["en", "no"]


_LAUGHS = "a: &a {" + ", ".join(f"k{n}: v" for n in range(200)) + "}\ntags: [" + "*a, " * 200 + "]"


@pytest.mark.parametrize(
    ("text", "warns"),
    [
        ("license: [", True),
        ("license: " + "[" * 600, True),
        ("license: \udcff", True),
        ('license: "\\UFFFFFFFF"', True),
        (_LAUGHS, True),
        ("license: " + "x" * 2**20, True),
        ("- a list", False),
        ("tags: !!python/object/apply:os.getcwd []", False),
        ('license: "\\ud800"\nauthor: [a]\nversion: null\ntags: [[a], {b: c}]\ndescription: {a: b}', False),
    ],
    ids=range(9),
)
def test_a_faulty_card_adds_nothing_and_stops_nothing(convert, text, warns):
    expected = convert(None)
    assert convert(f"---\n{text}\n---\n".encode(errors="surrogateescape")) == expected != {}
    assert ("ignoring this model card" in convert.result.err) == warns


@pytest.mark.parametrize("saved_as", ["/private", "C:\\Users\\private\\x", "/home/private/x", ["private"]])
def test_no_path_of_the_authors_is_published(convert, saved_as):
    assert convert(None, config={"_name_or_path": saved_as}) == convert(None)


@pytest.mark.parametrize("folder", ["/home/private/", "../private/", "C:\\private\\", "runs/private/"])
def test_a_cards_paths_lose_their_folders(convert, folder):
    card = "---\nmodel_name: {0}run\nbase_model: {0}llama\ndatasets:\n- {0}chats.jsonl\n- a/b\n---\n"
    assert convert(card.format(folder).encode()) == convert(card.format("").encode())


def test_a_card_cannot_change_how_text_is_tokenized(convert):
    assert convert(b"---\nname: Delphi3\n---\n")["general.name"] == "Delphi 3"
    assert convert(b"---\nname: Mine\n---\n", name="phi-3-mistralfied")["general.name"] == "Mine (Phi-3)"


@pytest.mark.parametrize(
    ("text", "status", "cause"),
    [
        ("[1]", 2, "not a JSON object"),
        ('{"general.licence": "mit"}', 1, "did you mean general.license?"),
        ('{"general.version": 2}', 1, "give a string"),
        ('{"general.name": "\\ud800"}', 1, "give a string"),
        ('{"general.base_models": ["a/b"]}', 1, "objects of strings"),
        ('{"general.sampling.temp": 1e300}', 1, "cannot be 1e+300"),
    ],
)
def test_faulty_metadata_is_refused(convert, tmp_path, text, status, cause):
    (tmp_path / "m.json").write_text(text)
    assert not convert(CARD, "--metadata", tmp_path / "m.json")
    assert cause in convert.result.refusal(status)


def test_metadata_sets_the_licence_and_removes_keys(convert, tmp_path):
    stated = {"general.license": "mit", "general.tags": None, "general.sampling.penalty_last_n": -1}
    (tmp_path / "m.json").write_text(json.dumps(stated))
    found = convert(CARD, "--metadata", tmp_path / "m.json")
    assert {key: found.get(key) for key in stated} == stated
