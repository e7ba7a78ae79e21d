"""`--hellaswag`, `--winogrande` and `--multiple-choice`."""

import json
import random
import re

import numpy as np
import pytest

from tests.cli.process import oracle
from tests.cli.scoring import assert_same_lines, multiple_choice_file
from tests.tiny.builder import TinyModel

WORDS = ["the", "rower", "ran", "on", "sand", "and", "in", "a", "café", "of", "her", "own"]


def write_tasks(suite, path, count):
    rng = random.Random(count)

    def phrase(least=2):
        return " ".join(rng.choices(WORDS, k=rng.randint(least, 5)))

    def answers(size):
        return [f"{word} {phrase()}" for word in rng.sample(WORDS, size)]

    if suite == "hellaswag":
        lines = [line for _ in range(count) for line in (phrase(), str(rng.randrange(4)), *answers(4))]
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    elif suite == "winogrande":
        rows = [
            f'{index},"{phrase()}, so _ {phrase(3)}.",{",".join(rng.sample(WORDS, 2))},{rng.randint(1, 2)}\n'
            for index in range(count)
        ]
        path.write_text("".join(rows), encoding="utf-8")
    else:
        tasks = [(phrase(), answers(rng.randint(2, 4)), rng.randrange(2)) for _ in range(count)]
        path.write_bytes(multiple_choice_file(tasks))
    return path


@pytest.mark.parametrize(("tokenizer", "most"), [("spm", 1000), ("bpe", 25)])
@pytest.mark.parametrize("suite", ["hellaswag", "winogrande", "multiple-choice"])
def test_selection_and_scores_are_llama_cpps(ggrt, tmp_path, suite, tokenizer, most):
    tasks = write_tasks(suite, tmp_path / "tasks", 100)
    flags = ["-m", TinyModel(tokenizer=tokenizer).path, "-bf", tasks, "-t", 1]
    flags += [f"--{suite}", f"--{suite}-tasks", most]
    expected, log = oracle("llama-perplexity", *flags)
    result = ggrt("perplexity", *flags, "-b", 300)

    def rows(output):
        return "".join(re.findall(r"(?m)^(?:task|\d+)\t.*\n", output))

    assert len(re.findall(r"(?m)^\d+\t", result.out)) == min(most, 100)
    assert_same_lines(rows(result.out), rows(expected), rel=1e-3)
    for conclusion in re.findall(r"Final .*", log):
        assert conclusion in result.out and conclusion in result.err


def test_random_chance_is_what_guessing_scores(ggrt, tmp_path):
    """llama.cpp divides the tasks by all their choices, which would give a third here."""
    (tmp_path / "tasks").write_bytes(multiple_choice_file([("a", WORDS[:2], 0), ("a", WORDS[:4], 0)]))
    result = ggrt("perplexity", "-m", TinyModel().path, "--multiple-choice", "-bf", tmp_path / "tasks")
    assert "Random chance: 37.5000 +/- " in result.out


def test_json_has_every_answer(ggrt, tmp_path):
    flags = ["-m", TinyModel().path, "--hellaswag", "-f", write_tasks("hellaswag", tmp_path / "tasks", 7)]
    found = json.loads(ggrt("perplexity", *flags, "--json").out)
    assert found["tasks"] == len(found["answers"]) == 7 and found["random_chance"] == 0.25
    assert [answer["choice"] for answer in found["answers"]] == [
        np.argmax(answer["scores"]) for answer in found["answers"]
    ]
    assert f"7\t{found['accuracy']['value']:.8%}" in ggrt("perplexity", *flags).out


def test_tasks_that_llama_cpp_cannot_score_get_numbers(ggrt, tmp_path):
    """The blank comes first with no BOS before it, comes last, or has the same word for both options."""
    rows = ["0,_ ran on the sand.,rower,café,1", "1,the sand of _,rower,café,2", "2,on the _,sand,sand,2"]
    (tmp_path / "tasks").write_text("\n".join(rows), encoding="utf-8")
    flags = ["-m", TinyModel(tokenizer="bpe").path, "--winogrande", "-f", tmp_path / "tasks", "--json"]
    answers = json.loads(ggrt("perplexity", *flags).out)["answers"]
    assert all(-30 < score < 0 for answer in answers for score in answer["scores"])
    assert len(answers) == 3 and answers[2]["choice"] == 1


def test_failures_name_their_task(ggrt, tmp_path):
    flags = ["--multiple-choice", "-f", write_tasks("multiple-choice", tmp_path / "tasks", 3)]
    assert "task 1 takes" in ggrt("perplexity", "-m", TinyModel().path, *flags, "-c", 1).refusal(1)
    broken = TinyModel(tensors={"output_norm.weight": np.full(64, np.nan, np.float32)})
    model = broken.write(tmp_path / "nan.gguf")
    assert "task 1 are not finite" in ggrt("perplexity", "-m", model, *flags).refusal(1)
