import gzip
import io
import json

import numpy as np
import pytest

from tests.embedding.checkpoints import QUERY, TEXTS, model_path, recorded
from tests.tiny.builder import TinyModel

LINES = "\n".join(TEXTS)
EXACT = "-t", 1, "-ctk", "f32", "-ctv", "f32"


@pytest.fixture
def embed(ggrt):
    return lambda *flags, name="bert", **more: ggrt("embed", "-m", model_path(name), *EXACT, *flags, **more)


def assert_embeddings(found, name="bert"):
    expected = recorded(name) / np.linalg.norm(recorded(name), axis=1, keepdims=True)
    np.testing.assert_allclose(found, expected, atol=2e-6)


def entries(result, key="embedding"):
    data = json.loads(result.out)["data"]
    assert [(each["object"], each["index"]) for each in data] == [(key, index) for index in range(len(data))]
    return [each[key] for each in data]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", (LINES + "\n").replace("\n", "\r\n").encode("utf-16")),
        ("a.txt.gz", gzip.compress(LINES.encode())),
        ("a.jsonl", "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS).encode()),
        ("a.json", json.dumps(TEXTS).encode()),
        ("a.csv", ("id;text\n" + "".join(f'1;"{text}"\n' for text in TEXTS)).encode()),
    ],
)
def test_texts_come_from_files_and_pipes(embed, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert_embeddings(entries(embed("-f", tmp_path / name)))
    assert_embeddings(entries(embed(*["--column", "text"] * name.endswith("csv"), stdin=content)))


def test_a_first_row_is_never_guessed_to_be_a_header(embed, tmp_path):
    (path := tmp_path / "a.csv").write_text("apples\npears\n")
    assert "'apples' may be a column's name" in embed("-f", path).refusal(1)
    assert len(entries(embed("-f", path, "--column", "apples"))) == 1


def test_texts_come_from_flags(embed):
    assert_embeddings(entries(embed("-p", rf"{TEXTS[0]}\n{TEXTS[1]}", "-p", TEXTS[2])))
    assert_embeddings(entries(embed("-p", "<#>".join(TEXTS).replace(" ", "\n"), "--embd-separator", "<#>")))
    assert embed("-p", "b", "--prefix", "a ").out == embed("-p", "a b").out
    blank = embed(stdin=b"a\n\nb\\nc\n")
    assert len(entries(blank)) == 3 and "1 in all, the first at standard input: line 2" in blank.err


def test_every_format_has_the_same_numbers(embed, tmp_path):
    def shown(form):
        return embed("-p", LINES, "--embd-output-format", form)

    assert_embeddings(json.loads(shown("array").out))
    assert_embeddings(np.loadtxt(io.StringIO(shown("raw").out)))
    assert_embeddings(np.load(io.BytesIO(shown("npy").raw)))
    compared = shown("json+")
    assert_embeddings(rows := np.array(entries(compared)))
    np.testing.assert_allclose(json.loads(compared.out)["cosineSimilarity"], rows @ rows.T, atol=1e-4)
    for _ in range(2):
        assert not embed("-p", LINES, "-o", tmp_path / "a.npy").out
        assert not embed("-p", LINES, "-o", tmp_path / "a.json").out
    assert_embeddings(np.load(tmp_path / "a.npy"))
    assert (tmp_path / "a.json").read_text() == shown("json").out


@pytest.mark.parametrize("order", [-1, 0, 1, 3])
def test_normalising(embed, order):
    raw = recorded("bert")
    norms = np.linalg.norm(raw, order if order > 0 else np.inf, axis=1, keepdims=True)
    expected = raw if order < 0 else raw / norms * (1 if order else 32760)
    found = entries(embed("-p", LINES, "--embd-normalize", order))
    np.testing.assert_allclose(found, expected, atol=2e-5 if order else 1)


def test_with_no_pooling_each_token_has_a_row(embed):
    flags = "-p", LINES, "--pooling", "none", "--embd-normalize", -1
    texts = entries(embed(*flags))
    np.testing.assert_allclose([np.mean(rows, 0) for rows in texts], recorded("bert"), atol=2e-5)
    stacked = np.load(io.BytesIO(embed(*flags, "--embd-output-format", "npy").raw))
    np.testing.assert_allclose(stacked, np.concatenate(texts), atol=1e-6)


@pytest.mark.parametrize("name", ["cross-encoder", "three labels", "Qwen3-Reranker"])
def test_reranking(embed, name):
    scores = entries(embed("-p", LINES, "--query", QUERY, "--no-mmap", name=name), "score")
    np.testing.assert_allclose(scores, recorded(name).squeeze(), atol=2e-5)
    pairs = "\n".join(f"{QUERY}\t{text}" for text in TEXTS).encode()
    assert entries(embed(stdin=pairs, name=name), "score") == scores


def test_a_long_text_is_refused_before_any_output_or_cut(embed):
    line = embed("-c", 6, stdin=b"a\nb c d e f\n").refusal(1)
    assert "standard input: line 2 has more than the 6 tokens that fit; cut it with --truncate" in line
    cut = embed("-c", 6, "--truncate", stdin=b"a\nb c d e f\n")
    assert cut.out == embed("-p", r"a\nb c d e").out and "cut to 6 tokens: 1 of 2" in cut.err


@pytest.mark.parametrize(
    ("flags", "name", "stdin", "status", "message"),
    [
        ([], "bert", b"", 1, "standard input has no text"),
        ([], "bert", b'{"text": "a"}\n{"text": null}\n', 1, "line 2 has no text"),
        ([], "bert", b'{"text": "a"}\n{"text"', 1, "or give it as a .txt file"),
        ([], "bert", b'{"messages": [{"role": "user", "content": "a"}]}', 1, "holds chats"),
        (["--query", "a"], "bert", b"a", 2, "--query needs the pooling rank"),
        (["--pooling", "rank"], "bert", b"a", 1, "no classifier"),
        (["-c", 151], "bert", b"a", 1, "only 150 positions"),
        (["--attention", "causal"], "bert", b"a", 2, "the architecture decides"),
        (["--embd-separator", ""], "bert", b"a", 2, "cannot be empty"),
        (["-o", "a.npy", "--embd-output-format", "raw"], "bert", b"a", 2, "cannot go into a .npy"),
        (["--override-kv", "bert.attention.causal=bool:true"], "bert", b"a", 1, "attention is causal"),
        (["--override-kv", "bert.pooling_type=int:5"], "bert", b"a", 1, "from 0 to 4"),
        ([], "cross-encoder", b"a\tb\nc", 1, r"line 2 has no '\t' between"),
        (["--embd-normalize", 2], "cross-encoder", b"a\tb", 2, "not normalised"),
        (["--embd-output-format", "json+"], "cross-encoder", b"a\tb", 2, "use json"),
    ],
)
def test_refusals(embed, flags, name, stdin, status, message):
    assert message in embed(*flags, name=name, stdin=stdin).refusal(status)


def test_overrides_of_the_pooling_and_of_a_rerankers_prompt_apply_with_no_warning(embed):
    pooled = embed("-p", "a b", "--override-kv", "bert.pooling_type=int:2")
    assert pooled.out == embed("-p", "a b", "--pooling", "cls").out and "warning" not in pooled.err
    prompt = "tokenizer.chat_template.rerank=str:a, b {query} c, {document}"
    ranked = embed("-p", "b", "--query", "a", "--override-kv", prompt, name="Qwen3-Reranker")
    assert "1 text of 11 tokens" in ranked.err and "warning" not in ranked.err


def test_an_output_replaces_no_other_file(embed, tmp_path):
    for content in ("a\nb\n", '[{"text": "a"}]', "1 apple\n"):
        (path := tmp_path / "a.json").write_text(content)
        embed("-p", "a", "-o", path).refusal(1)
        assert path.read_text() == content


def test_a_model_that_states_no_pooling_gets_the_usual_one(ggrt):
    flags = "embed", "-m", TinyModel().path, "-p", "a b", "-t", 1
    unstated = ggrt(*flags)
    assert "the pooling is last; choose with --pooling" in unstated.err
    assert unstated.out == ggrt(*flags, "--pooling", "last").out


@pytest.mark.parametrize("name", ["bert", "Qwen3-Reranker"])
def test_other_commands_point_to_embed(ggrt, tmp_path, name):
    (text := tmp_path / "text.txt").write_text("a b c " * 500)
    model = "-m", model_path(name)
    for arguments in (
        ("main", *model, "-p", "a"),
        ("chat", *model),
        ("perplexity", *model, "-f", text),
        ("compare", "-f", text, model_path(name), model_path(name)),
        ("imatrix", *model, "-f", text, "-o", tmp_path / "imatrix.gguf"),
        ("bench", *model),
        ("plan", *model, "--for", "chat"),
    ):
        assert "`ggrt embed`" in ggrt(*arguments).refusal(1), arguments


def test_an_encoder_is_planned_and_quantized(ggrt, tmp_path):
    assert json.loads(ggrt("plan", "-m", model_path("bert"), "--json").out)["fits"]
    assert not ggrt("quantize", model_path("bert"), tmp_path / "a.gguf", "F16").status
    found = entries(ggrt("embed", "-m", tmp_path / "a.gguf", "-p", LINES, "--embd-normalize", -1, *EXACT))
    np.testing.assert_allclose(found, recorded("bert"), atol=5e-3)
