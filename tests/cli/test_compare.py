import json
import shutil
from itertools import combinations

import numpy as np
import pytest

from tests.cli.scoring import TEXT
from tests.running import hidden_states, open_runner
from tests.tiny.builder import TinyModel

BASE = TinyModel()
NEAR = TinyModel(keys={"llama.rope.freq_base": 9000.0})
FAR = TinyModel(keys={"llama.rope.freq_base": 100.0})


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return ["-f", tmp_path / "text.txt", "-c", 100, "--chunks", 3, "-b", 200]


def log_probabilities(tiny):
    """Of the second halves of three chunks of 100, in f64, and their targets."""
    with open_runner(tiny.path, context=100, parallel=3) as runner:
        tokenizer = runner.model.header.tokenizer
        chunks = np.reshape(tokenizer.encode(TEXT)[:300], (3, 100))
        hidden = [
            hidden_states(runner, runner.open(), [tokenizer.bos, *chunk[1:-1]])[50:] for chunk in chunks
        ]
        logits = runner.logits(np.concatenate(hidden)).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), chunks[:, 51:].ravel()


def test_the_figures_are_exact(ggrt, flags):
    found = json.loads(ggrt("compare", BASE.path, NEAR.path, FAR.path, BASE.path, *flags, "--json").out)
    base, targets = log_probabilities(BASE)
    assert found["scored_tokens"] == len(targets) and found["base"]["bytes"] == BASE.path.stat().st_size
    by_chunk = {}
    for quant, tiny in zip(found["quants"], (NEAR, FAR, BASE), strict=True):
        tested, _ = log_probabilities(tiny)
        divergences = (np.exp(base) * (base - tested)).sum(axis=1)
        perplexity = np.exp(-tested[np.arange(len(targets)), targets].mean())
        assert quant["perplexity"]["value"] == pytest.approx(perplexity, rel=1e-6)
        assert quant["kl_divergence"]["value"] == pytest.approx(divergences.mean(), rel=1e-4, abs=0)
        assert quant["kl_divergence_percentiles"]["50"] == pytest.approx(
            np.median(divergences), rel=1e-3, abs=0
        )
        assert quant["same_top"]["value"] == np.mean(base.argmax(axis=1) == tested.argmax(axis=1))
        by_chunk[str(tiny.path)] = divergences.reshape(3, -1).mean(axis=1)
    assert found["base"]["perplexity"] == found["quants"][2]["perplexity"]
    ranked = [str(tiny.path) for tiny in (BASE, NEAR, FAR)]
    assert [(pair["better"], pair["worse"]) for pair in found["pairs"]] == list(combinations(ranked, 2))
    for pair in found["pairs"]:
        gaps = by_chunk[pair["worse"]] - by_chunk[pair["better"]]
        mean, error = gaps.mean(), gaps.std(ddof=1) / 3**0.5
        assert pair["difference"] == pytest.approx({"value": mean, "uncertainty": error}, rel=1e-3)
        # Student's distribution with two degrees of freedom.
        assert pair["p_value"] == pytest.approx(1 - mean / (2 * error**2 + mean**2) ** 0.5, rel=2e-3)
        assert pair["significant"] == (pair["p_value"] < 0.05)


def test_tasks_and_chats_get_the_figures_that_each_model_gets_alone(ggrt, tmp_path):
    words = TEXT.split()
    tasks = [
        {"question": " ".join(words[n : n + 9]), "choices": words[n + 9 : n + 11 + n % 2], "answer": n % 2}
        for n in range(30)
    ]
    turns = [{"role": ("user", "assistant")[n % 2], "content": word} for n, word in enumerate(words)]
    chats = [{"messages": turns[n : 2 * n + 2]} for n in (0, 2, 4)]
    for flag, records, field in (
        ("--multiple-choice", tasks, "answers"),
        ("--assistant-only", chats, "records"),
    ):
        (tmp_path / "data.json").write_text(json.dumps(records))
        flags = [flag, "-f", tmp_path / "data.json", "-b", 300]
        found = json.loads(ggrt("compare", BASE.path, FAR.path, BASE.path, *flags, "--json").out)
        base, far, same = found["base"], *found["quants"]
        for model in (base, far):
            alone = json.loads(ggrt("perplexity", "-m", model["model"], *flags, "--json").out)
            assert model.get("accuracy") == alone.get("accuracy")
            for ours, theirs in zip(model[field], alone[field], strict=True):
                for name, value in theirs.items():
                    assert ours[name] == (value if name == "place" else pytest.approx(value, rel=1e-5))
        assert len(far["records"]) == found["chunks"] == len(records)
        assert {record["kl_divergence"] for record in same["records"]} == {0}
        total = sum(record["kl_divergence"] * record["scored_tokens"] for record in far["records"])
        assert total / found["scored_tokens"] == pytest.approx(far["kl_divergence"]["value"])
        table = ggrt("compare", BASE.path, FAR.path, *flags).out
        if field == "answers":
            right = [answer["scores"][task["answer"]] for answer, task in zip(far[field], tasks, strict=True)]
            assert [-np.log(record["perplexity"]) for record in far["records"]] == pytest.approx(right)
            gaps = sorted(pair["difference"]["value"] for pair in found["pairs"][1:])
            gap = abs(far["accuracy"]["value"] - base["accuracy"]["value"])
            assert gap and gaps == pytest.approx([0, gap, gap])
            assert (
                f"{100 * far['accuracy']['value']:.2f} ±" in table
                and f"| accuracy | {100 * gap:.2f} ±" in table
            )
        else:
            assert "accuracy" not in table and "noise" not in table


@pytest.mark.parametrize(("suffix", "mark"), [("png", b"\x89PNG"), ("svg", b"<svg"), ("PDF", b"%PDF")])
def test_a_files_name_stays_text_in_the_table_and_the_plot(ggrt, flags, tmp_path, suffix, mark):
    odd = shutil.copy(FAR.path, tmp_path / "$\\bad{$ <b>|_Q4_K\x1b模.gguf")
    plot = tmp_path / f"plot.{suffix}"
    rows = ggrt("compare", BASE.path, NEAR.path, odd, *flags, "--plot", plot).out.splitlines()
    assert len(rows) == 9 and len({len(row) for row in rows[:5]}) == 1
    assert rows[4].startswith(r"| \$\\bad{\$ \<b\>\|\_Q4_K\\x1b模.gguf ")
    assert rows[4].split(" | ")[0][1:] in rows[8]
    assert mark in plot.read_bytes()[:400]


def test_what_would_fail_is_refused_before_the_run(ggrt, flags, tmp_path):
    def refusal(*arguments, status=1):
        result = ggrt("compare", BASE.path, *arguments, *flags)
        assert "ETA" not in result.err
        return result.refusal(status)

    assert "QUANTS" in refusal(status=2)
    assert "absent.gguf" in refusal(NEAR.path, tmp_path / "absent.gguf")
    assert "another vocabulary" in refusal(TinyModel(tokenizer="bpe").path)
    assert "--chunks" in refusal(NEAR.path, "--multiple-choice", status=2)
    assert "give that too" in refusal(NEAR.path, "--multiple-choice-tasks", 5, status=2)
    assert "leave out --assistant-only" in refusal(NEAR.path, "--assistant-only")
    assert ".png" in refusal(NEAR.path, "--plot", tmp_path / "plot.gguf")
    assert "not a folder" in refusal(NEAR.path, "--plot", tmp_path / "absent" / "plot.png")


def test_a_broken_model_is_named(ggrt, flags, tmp_path):
    broken = TinyModel(tensors={"output_norm.weight": np.full(64, np.nan, np.float32)})
    model = broken.write(tmp_path / "nan.gguf")
    assert f"{model}: the scores" in ggrt("compare", BASE.path, NEAR.path, model, *flags).refusal(1)
    assert f"{model}: the scores" in ggrt("compare", model, NEAR.path, *flags).refusal(1)
