"""`ggrt.convert`, `quantize` and `compare` do what the commands do, from a name on the hub to a card."""

import json

import pytest

import ggrt as api
from ggrt.formats.gguf_file import read_gguf
from ggrt.hub import ModelRequest
from tests.cli.conftest import ggrt  # noqa: F401
from tests.cli.scoring import TEXT
from tests.cli.test_quantize import MODEL
from tests.convert.checkpoints import CONFIG, random_weights
from tests.convert.test_adapter import draw_adapter, write_adapter
from tests.hub.conftest import hub, serve, waits  # noqa: F401
from tests.hub.server import REPO, offer_checkpoint


@pytest.fixture
def run(ggrt, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    return ggrt


@pytest.fixture
def repository(hub):  # noqa: F811
    return hub


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_notebook_and_a_shell_make_the_same_folder(run, repository, tmp_path):
    card = {"README.md": b"---\nlicense: mit\n---\n"}
    offer_checkpoint(repository, tmp_path, weights=random_weights(CONFIG, "float16"), files=card)
    (text := tmp_path / "private" / "words.txt").parent.mkdir()
    text.write_text(TEXT, "utf-8")
    ours, theirs, calls = tmp_path / "ours", tmp_path / "theirs", []
    options, flags = (
        {"context": 64, "chunks": 2, "threads": 1},
        ["-f", text, "-c", 64, "--chunks", 2, "-t", 1],
    )

    base = api.convert(REPO, f"{ours}/")
    paths = api.quantize(
        *(base, ours, ["q8_0", "Q4_0"]),
        text=text,
        tensor_types={"attn_v": "q8_0"},
        metadata={"general.quantized_by": "Ada"},
        progress=lambda *call: calls.append(call),
        **options,
    )
    assert [path.name for path in (base, *paths)] == ["tiny-F16.gguf", "tiny-Q8_0.gguf", "tiny-Q4_0.gguf"]
    assert calls[-1][0] == calls[-1][1]
    keys = read_gguf(paths[1]).metadata
    assert (keys["general.license"], keys["quantize.calibration.datasets"]) == (
        "mit",
        ["words.txt", "sampled by the model"],
    )
    found = api.compare(ours, text, markdown=ours / "README.md", **options)

    assert run("convert", f"hf.co/{REPO}", "--outtype", "auto", "-o", "theirs/").out
    line = ["Q8_0,Q4_0", "--tensor-type", "attn_v=q8_0", "--override-kv", "general.quantized_by=str:Ada"]
    assert run("quantize", REPO, theirs, *line, *flags).out
    assert run("compare", theirs, *flags, "--markdown", theirs / "README.md").out == str(found)
    assert contents(ours) == contents(theirs)
    assert not any(b"private" in content for content in contents(ours).values())
    assert f"base_model: {REPO}" in (ours / "README.md").read_text("utf-8")
    repository.requests.clear()
    shown = json.loads(run("compare", REPO, *paths, *flags, "--json").out)
    assert not repository.requests
    assert found.rows[0]["perplexity"] == shown["base"]["perplexity"]["value"]
    for row, quant in zip(found.rows[1:], shown["quants"], strict=True):
        assert (row["kl_divergence"], row["kl_divergence_uncertainty"]) == tuple(
            quant["kl_divergence"].values()
        )


def test_a_conversion_without_its_cards_keys_is_neither_used_nor_replaced(run, repository, tmp_path):
    card = {"README.md": b"---\nlicense: mit\n---\n"}
    offer_checkpoint(repository, tmp_path, weights=random_weights(CONFIG, "float16"), files=card)
    (old := ModelRequest(REPO, "F16").converted).parent.mkdir(parents=True)
    MODEL.write(old)
    assert run("quantize", REPO, "Q8_0").out
    assert read_gguf(tmp_path / "tiny-Q8_0.gguf").metadata["general.license"] == "mit"
    assert old.read_bytes() == MODEL.path.read_bytes()


def test_a_repository_of_ggufs_gives_its_floats_and_never_a_quant(run, repository, tmp_path):
    repository.files["m-Q4_K_M.gguf"] = b"GGUF"
    assert "no GGUF in F16" in run("quantize", REPO, "Q4_0").refusal(1)
    assert "no safetensors" in run("convert", REPO).refusal(1)
    assert "alone" in run("convert", f"{REPO}:Q4_K_M").refusal(1)
    repository.files["m-f16.gguf"] = MODEL.path.read_bytes()
    assert "wrote m-Q4_0.gguf" in run("quantize", REPO, "Q4_0").out
    assert repository.downloads == ["m-f16.gguf"]


def test_an_adapter_converts_by_name(run, repository, tmp_path):
    offer_checkpoint(repository, tmp_path)
    write_adapter(tmp_path / "adapter", draw_adapter(random_weights())[0])
    repository.files.clear()
    repository.files |= contents(tmp_path / "adapter")
    made = [run("convert", name, "--base", tmp_path / "source").out.strip() for name in (REPO, "adapter")]
    assert made == ["tiny-F32.gguf", "adapter-F32.gguf"]
    assert (tmp_path / made[0]).read_bytes() == (tmp_path / made[1]).read_bytes()


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({}, "no quant to make"),
        ({"types": "Q9"}, "one of .*Q4_K_M"),
        ({"types": [2]}, "a str"),
        ({"bpw": "4"}, "from 1 to 32"),
        ({"bpw": [4, float("nan")]}, "from 1 to 32"),
        ({"size": 10**5}, "nothing to measure"),
        ({"types": "COPY", "text": "a"}, "changes no weight"),
        ({"types": "Q4_0", "chunks": 2}, "no text"),
        ({"types": "Q4_0", "sample_text": True, "chunks": 10**9}, "smaller chunks$"),
        ({"types": "Q4_0", "tensor_types": {"none": "Q8_0"}}, "^the pattern.*; correct it$"),
        ({"bpw": 2, "text": "in the end"}, r"give bpw=\S+ or more"),
        ({"types": "Q4_0,Q8_0"}, "name a folder"),
        ({"types": "Q4_0", "tensor_types": {"(": "Q8_0"}}, "regular expressions"),
        ({"types": "Q4_0", "metadata": {"a": [1]}}, "a bool"),
        ({"types": "Q4_0", "metadata": {"a": 2**70}}, "a number from"),
        ({"types": "Q4_0", "metadata": {"a": "\ud800"}}, "UTF-8"),
    ],
)
def test_faulty_arguments(tmp_path, keywords, cause):
    with pytest.raises(api.InputError, match=cause):
        api.quantize(MODEL.path, tmp_path / "q.gguf", **keywords)
    assert not list(tmp_path.iterdir())


def test_remedies_are_keywords_that_can_be_pasted(tmp_path):
    (quant,), out = api.quantize(MODEL.path, tmp_path / "q.gguf", "Q8_0"), tmp_path / "out.gguf"
    with pytest.raises(api.InputError, match=r"allow_requantize=True, or .* tensor_types={'\w+': 'Q8_0'}$"):
        api.quantize(quant, out, "Q4_0")
    with pytest.raises(api.OutOfMemoryError, match=r"use memory=\d+ \* 2\*\*20"):
        api.quantize(MODEL.path, out, "Q4_0", text=TEXT, context=64, memory=1)


def test_a_callback_that_raises_leaves_no_file(tmp_path):
    def stop(done, total):
        raise OSError("mine")

    with pytest.raises(OSError, match="mine"):
        api.quantize(MODEL.path, tmp_path / "quants", "Q4_0,Q8_0", split_max_size=50_000, progress=stop)
    assert not list(tmp_path.iterdir())
    with pytest.raises(api.InputError, match="nothing to compare"):
        api.compare(MODEL.path, TEXT)
