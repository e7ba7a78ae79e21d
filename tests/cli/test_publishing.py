"""Several quants in a folder, shards, edited metadata, and the folder's table in a model card."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt

from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import read_gguf
from ggrt.formats.model_file import read_model_file
from ggrt.formats.naming import model_name
from ggrt.hub.choosing import choose_gguf
from tests.cli.test_quantize import MODEL, imatrix_for
from tests.cli.test_quantize_targets import text  # noqa: F401
from tests.formats.rewriting import split
from tests.outside import llama_cpp
from tests.tiny.builder import TinyModel


@pytest.fixture
def source(tmp_path):
    return MODEL.write(tmp_path / "Tiny-1M-F16.gguf")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "quants"


@pytest.fixture
def words(text):  # noqa: F811
    return text


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def keys(path):
    return {key: (field.types, field.contents()) for key, field in gguf.GGUFReader(path).fields.items()}


def weights(path):
    return {name: tensor.data.tobytes() for name, tensor in read_model_file(path).tensors.items()}


def their_logits(path, words):
    saved = words[1].with_name("logits")
    line = [llama_cpp("llama-perplexity"), "-m", path, *words, "-t", 1, "--kl-divergence-base", saved]
    subprocess.run(list(map(str, line)), capture_output=True, check=True)
    return saved.read_bytes()


def test_several_quants_are_those_of_single_runs_and_the_hub_finds_them(
    ggrt, source, folder, words, tmp_path
):
    assert ggrt(
        "quantize", source, folder, "q4_0,Q8_0,Q4_0,copy", "--bpw", "6,7.5", "--size", "90KB", *words
    ).out
    labels = "6.0bpw", "7.5bpw", "90.0KB", "F16", "Q4_0", "Q8_0"
    assert names(folder) == [f"Tiny-1M-{label}.gguf" for label in labels]
    for label in labels:
        assert choose_gguf(names(folder), label.upper()) == [f"Tiny-1M-{label}.gguf"]
    assert not choose_gguf(names(folder), "5BPW")
    assert (folder / source.name).read_bytes() == source.read_bytes()
    assert ggrt("quantize", source, tmp_path / "alone.gguf", "--bpw", 7.5, *words).out
    assert (folder / "Tiny-1M-7.5bpw.gguf").read_bytes() == (tmp_path / "alone.gguf").read_bytes()


@pytest.mark.parametrize(
    ("file", "stated", "name"),
    [
        ("Qwen2.5-7B.BF16.gguf", "x", "Qwen2.5-7B"),
        ("a_fp16-chat-Q4_K_M.gguf", "x", "a-chat"),
        ("ggml-model-f16.gguf", "SmolLM2 135M Instruct", "SmolLM2-135M-Instruct"),
        ("F16.gguf", "../../a\x1b/b", "a-b"),
        ("F16.gguf", "模" * 500, "模" * 40),
        ("F16.gguf", "..", "model"),
    ],
)
def test_a_models_name_is_safe_for_a_file_and_has_no_type(tmp_path, file, stated, name):
    assert model_name(read_gguf(replace(MODEL, keys={"general.name": stated}).write(tmp_path / file))) == name


def test_a_folder_keeps_what_it_has_and_a_failure_leaves_nothing(ggrt, source, folder, tmp_path):
    broken = replace(MODEL, tensors={"output_norm.weight": np.full(64, np.nan, np.float32)})
    broken = broken.write(tmp_path / "nan.gguf")
    assert ggrt("quantize", broken, folder, "Q4_0,Q8_0", "--split-max-size", "40K").status == 1
    told = ggrt("quantize", source, folder, "Q4_0,Q8_0", "--dry-run").out
    assert told.count("would write") == 2 and told.count("Q4_0 [") == told.count("Q8_0 [") > 1
    assert not folder.exists()
    assert ggrt("quantize", source, f"{folder}/", "Q4_0").out
    assert ggrt("quantize", source, folder, "Q8_0", "--split-max-size", "60K").out
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for line in ("Q5_0,Q4_0", "Q4_0 --split-max-size 40K", "Q8_0", "Q8_0 --split-max-size 30K"):
        assert "exists" in ggrt("quantize", source, folder, *line.split()).refusal(1)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_shards_keep_to_their_size_and_llama_cpp_runs_them(ggrt, source, folder, words, tmp_path):
    whole, merged = tmp_path / "whole.gguf", tmp_path / "merged.gguf"
    assert ggrt("quantize", source, whole, "Q8_0").out
    assert ggrt("quantize", source, f"{folder}/", "Q8_0", "--split-max-size", "40K").out
    first, *_ = shards = sorted(folder.iterdir())
    assert first.name == f"Tiny-1M-Q8_0-00001-of-{len(shards):05}.gguf" and 3 <= len(shards) <= 5
    assert max(shard.stat().st_size for shard in shards) <= 40_000
    expected = their_logits(whole, words)
    assert their_logits(first, words) == expected
    assert ggrt("quantize", shards[-1], merged, "COPY").out
    assert merged.read_bytes() == whole.read_bytes()
    assert "cannot be split" in ggrt("quantize", merged, folder, "COPY", "--split-max-size", "1K").err
    assert their_logits(min(folder.glob("merged-*")), words) == expected


def test_a_size_counts_the_headers_of_its_shards(ggrt, source, folder, words):
    assert ggrt("quantize", source, f"{folder}/", "--size", "110KB", "--split-max-size", "8K", *words).out
    assert 100_000 < sum(path.stat().st_size for path in folder.iterdir()) <= 110_000


def test_kept_shards_and_overrides_are_as_llama_quantize_writes_them(ggrt, source, tmp_path):
    first, *_ = split(source, tmp_path / "parts")
    flags = ["--keep-split"]
    for override in (
        "general.name=str:New",
        "llama.context_length=int:77",
        "a=int:3",
        "b=float:0.5",
        "c=bool:true",
    ):
        flags += ["--override-kv", override]
    assert ggrt("quantize", *flags, first, tmp_path / "ours.gguf", "Q8_0").out
    subprocess.run(
        [llama_cpp("llama-quantize"), *flags, first, tmp_path / "theirs", "Q8_0", "1"], capture_output=True
    )
    ours, theirs = (sorted(tmp_path.glob(f"{side}-*")) for side in ("ours", "theirs"))
    assert len(ours) == len(theirs) > 1
    for mine, other in zip(ours, theirs, strict=True):
        assert keys(mine) == keys(other)
        assert read_gguf(mine).tensors.keys() == read_gguf(other).tensors.keys()


def test_a_copy_keeps_the_record_of_its_making_and_a_new_quant_does_not(ggrt, source, tmp_path):
    quant, out = tmp_path / "q.gguf", tmp_path / "out.gguf"
    assert ggrt("quantize", "--imatrix", imatrix_for(MODEL, tmp_path / "i.gguf"), source, quant, "Q4_0").out
    assert tmp_path.name.encode() not in quant.read_bytes()
    assert ggrt(
        "quantize", quant, out, "COPY", "--override-kv", "quantize.imatrix.dataset=str:wiki,x=int:-1"
    ).out
    assert weights(out) == weights(quant)
    changed = {key: value[1] for key, value in keys(out).items() if keys(quant).get(key) != value}
    assert changed.pop("GGUF.kv_count") and changed == {"quantize.imatrix.dataset": "wiki", "x": -1}
    assert ggrt("quantize", "--allow-requantize", quant, out, "Q8_0").out
    assert not [key for key in keys(out) if key.startswith("quantize.")]


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("Q4_0,Q9", 2, "'Q9' is not a type"),
        ("Q4_0 Q8_0", 2, "with commas"),
        ("COPY,F16", 1, "would both be"),
        ("COPY --pure", 2, "other than COPY"),
        ("Q4_0 --keep-split --split-max-size 1G", 2, "cannot be used together"),
        ("Q4_0 --split-max-size 0G", 2, "cannot be empty"),
        ("Q4_0 --override-kv general.name=int:1", 1, "is str in this model"),
        ("Q4_0 --override-kv tokenizer.ggml.scores=str:a", 1, "an array"),
        ("Q4_0 --override-kv tokenizer.ggml.bos_token_id=int:-1", 1, "from 0 to"),
        ("Q4_0 --override-kv split.count=int:2", 1, "layout"),
        ("Q4_0 --override-kv llama.block_count=int:9", 1, "the file itself is sound"),
    ],
)
def test_bad_command_lines(ggrt, source, folder, line, status, cause):
    assert cause in ggrt("quantize", source, folder, *line.split()).refusal(status)
    assert not folder.exists()


def test_compare_finds_the_base_and_its_quants_in_a_folder(ggrt, source, folder, words):
    def compared(*models):
        found = json.loads(ggrt("compare", *models, *words, "--json").out)
        return [(each["type"], each["bytes"]) for each in (found["base"], *found["quants"])]

    assert ggrt("quantize", source, f"{folder}/", "Q4_0").out
    assert ggrt("quantize", source, f"{folder}/Q8_0/", "Q8_0", "--split-max-size", "60K").out
    imatrix_for(MODEL, folder / "data.gguf")
    shutil.copy(imatrix_for(MODEL, folder / "i.dat"), folder / "imatrix.gguf")
    TinyModel(blocks=1, weight_type=TensorType.Q8_0).write(folder / "other.gguf")
    assert "name the base" in ggrt("compare", folder, *words).refusal(1)
    shards = sorted(folder.glob("Q8_0/*"))
    expected = [
        ("F16", source.stat().st_size),
        ("Q8_0", sum(shard.stat().st_size for shard in shards)),
        ("Q4_0", (folder / "Tiny-1M-Q4_0.gguf").stat().st_size),
    ]
    assert ggrt("quantize", source, folder, "F16").out
    assert compared(folder)[1:] == expected[1:]
    assert compared(folder / source.name, folder) == compared(folder)
    shutil.copy(source, folder / "Another-F16.gguf")
    assert "could be the base" in ggrt("compare", folder, *words).refusal(1)
    shards[0].unlink()
    assert "missing" in ggrt("compare", source, folder, *words).refusal(1)


def test_a_card_names_the_model_as_text_and_keeps_what_its_author_wrote(ggrt, folder, words, tmp_path):
    name = "<!-- ggrt compare: end --> [a](b) *c* www.d.org $\\e{$"
    stated = {"general.name": name, "general.license": "mit\n---", "general.languages": ["no"]}
    stated["general.source.repo_url"] = "https://huggingface.co/owner/tiny"
    assert ggrt("quantize", replace(MODEL, keys=stated).write(tmp_path / "t.gguf"), folder, "F16,Q4_0").out
    card, plot = folder / "README.md", folder / "kl (1).svg"
    line = ["compare", folder, *words, "--markdown", card, "--plot", plot]
    table = ggrt(*line).out
    _, front, body = re.split(r"(?m)^---$", card.read_text())
    assert yaml.safe_load(front) == {
        "license": "mit\n---",
        "language": ["no"],
        "tags": ["gguf"],
        "base_model": "owner/tiny",
        "base_model_relation": "quantized",
    }
    inline = [part for block in MarkdownIt().enable("table").parse(body) for part in block.children or ()]
    assert inline[0].content == f"{name} GGUF"
    assert {part.type for part in inline} == {"text", "code_inline", "image"}
    assert inline[-1].attrs["src"] == "kl%20%281%29.svg" and "[a](b) *c* www.d.org" in plot.read_text()
    assert table in body and tmp_path.name not in body

    edited = card.read_bytes().replace(b"GGUF\n", b"GGUF\r\nMine \xff.\n") + b"Mine too."
    card.write_bytes(edited.replace(b"Q4_0", b"stale"))
    assert ggrt(*line).out and card.read_bytes() == edited
    card.write_text("No marks")
    assert ggrt(*line).out and card.read_text().startswith("No marks\n\n<!--")
    card.write_text(card.read_text().replace("compare: end -->", ""))
    assert "once each" in ggrt(*line).refusal(1)
    assert ".md" in ggrt("compare", folder, *words, "--markdown", folder / "t-F16.gguf").refusal(1)
