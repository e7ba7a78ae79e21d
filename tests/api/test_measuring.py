"""`ggrt.perplexity` and `ggrt.imatrix` against the commands, which are tested against llama.cpp."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ggrt
from ggrt.cli import run
from ggrt.formats.imatrix import read_imatrix
from tests.cli.scoring import TEXT
from tests.tiny.builder import TinyModel


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    return tmp_path / "text"


def test_perplexity_is_the_commands(model, text, command):
    expected = json.loads(command("perplexity", "-f", text, "-c", 32, "--chunks", 5, "--json"))
    expected = ggrt.Perplexity(**expected["perplexity"], chunks=5, scored_tokens=expected["scored_tokens"])
    for subject, source in ((model, text), (model, TEXT), (str(model.path), [text])):
        progress = mock.Mock()
        assert ggrt.perplexity(subject, source, context=32, chunks=5, progress=progress) == expected
        reports = [call.args for call in progress.call_args_list]
        assert reports == sorted(reports) and reports[-1] == (5, 5)


def test_an_imatrix_is_the_commands(model, text, tmp_path, command):
    flags = "-c", 32, "--chunks", 3, "--process-output", "--parse-special"
    command("imatrix", "-f", text, "-o", tmp_path / "theirs.gguf", *flags)
    for subject in (model, model.path):
        settings = {"context": 32, "chunks": 3, "process_output": True, "parse_special": True}
        ggrt.imatrix(subject, text, tmp_path / "ours.gguf", **settings)
        assert (tmp_path / "ours.gguf").read_bytes() == (tmp_path / "theirs.gguf").read_bytes()


@pytest.mark.parametrize(
    "error", [OSError("mine"), ggrt.InputError("mine; -c 1"), StopIteration(), KeyboardInterrupt()]
)
def test_a_callbacks_exception_comes_out_as_it_is_and_the_job_resumes(model, tmp_path, error):
    def stop(done, total):
        if done > total / 2:
            raise error

    reports, output, text = [], tmp_path / "imatrix.gguf", TEXT * 12
    with pytest.raises(type(error)) as caught:
        ggrt.imatrix(model, text, output, context=128, progress=stop)
    assert caught.value is error
    ggrt.imatrix(model, text, output, context=128, progress=lambda *at: reports.append(at))
    (first, total), *_ = reports
    assert first > total / 3 and read_imatrix(output).chunk_count == total
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("faked", ["ggrt.runtime.machine.available_memory", "ggrt.cpu.memory.mmap"])
def test_a_job_that_has_no_room_is_out_of_memory_and_is_not_tried_again(model, monkeypatch, caplog, faked):
    monkeypatch.setattr(faked, mock.Mock(return_value=0, **{"mmap.side_effect": OSError}))
    with pytest.raises(ggrt.OutOfMemoryError, match=r"RAM.*use a smaller context(, or [a-z ]+)?$"):
        ggrt.perplexity(model.path, TEXT, context=32)
    assert "planning again" not in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("ggrt.perplexity(model, str(text))", "names a file; give it as a Path"),
        ("ggrt.perplexity(model, [str(text)])", "text cannot be"),
        ("ggrt.perplexity(model, b'text')", "text cannot be"),
        ("ggrt.perplexity(model, Path('absent'))", "absent: No such file"),
        ("ggrt.perplexity(model, '')", "tokens"),
        ("ggrt.perplexity(model, text, context=1)", r"use context=\d+ or more"),
        ("ggrt.perplexity(model, text, chunks=0)", "chunks cannot be 0"),
        ("ggrt.perplexity(model, text, progress=True)", "progress cannot be True"),
        ("ggrt.perplexity(model, text, assistant_only=True)", "plain text.*leave out assistant_only"),
        ("ggrt.multiple_choice(model, text)", "give JSON Lines"),
        ("ggrt.multiple_choice(model, [])", "tasks cannot be"),
        ("ggrt.imatrix(model, text, text)", "is an input"),
        ("ggrt.imatrix(model, text, model.path)", "is an input"),
        ("ggrt.imatrix(model, text, text / 'below')", "not a folder"),
        ("ggrt.imatrix(model, text, 'long' * 999)", "too long"),
    ],
)
def test_bad_input_is_refused(model, text, call, message):
    with pytest.raises(ggrt.InputError, match=message):
        eval(call, {"ggrt": ggrt, "Path": Path, "model": model, "text": text})


def test_tasks_score_alike_from_the_command_the_function_and_a_session(model, session, tmp_path, command):
    tasks = [
        {
            "question": f"Who of the {n} ran?",
            "choices": ["the rower", "the end", "a", "1"][n % 3 :],
            "answer": 1,
        }
        for n in range(9)
    ]
    (path := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)), "utf-8")
    expected = json.loads(command("perplexity", "--multiple-choice", "-f", path, "-b", 100, "--json"))
    result = ggrt.Accuracy(**expected["accuracy"], answers=expected["answers"])
    assert ggrt.multiple_choice(model, path) == ggrt.multiple_choice(model.path, [str(path)]) == result
    for task, answer in zip(tasks, result.answers, strict=True):
        scores = session.score(task["question"], [f" {choice}" for choice in task["choices"]])
        assert [score.logprob / len(score.tokens) for score in scores] == answer["scores"]
        assert [len(score.tokens) for score in scores] == answer["scored_tokens"]
        assert answer["right"] == (max(answer["scores"]) == answer["scores"][1])
    assert all(answer in result.answers for answer in ggrt.multiple_choice(model, path, count=2).answers)


@pytest.mark.parametrize("batch", [1, 2048])
def test_the_assistants_turns_score_as_continuations_of_their_prompts(
    model, session, tmp_path, command, batch
):
    def chat(*texts):
        return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]

    chats = [chat("one", "of the", "rowers", "ran on", "sand"), chat("unanswered"), chat("in", "the end")]
    path = tmp_path / "chats.jsonl"
    path.write_text("\n".join(json.dumps({"messages": each}) for each in chats), "utf-8")
    found = json.loads(command("perplexity", "--assistant-only", "-f", path, "-b", batch, "--json"))
    assert [record["place"] for record in found["records"]] == [f"{path}: line 1", f"{path}: line 3"]
    every = []
    for record, messages in zip(found["records"], chats[::2], strict=True):
        logprobs = []
        for turn in range(1, len(messages), 2):
            prompt = model.apply_chat_template(messages[:turn], add_generation_prompt=True)
            whole = model.apply_chat_template(messages[: turn + 1])
            logprobs += session.score(prompt, [[*whole[len(prompt) : whole.index(4, len(prompt))], 4]])[
                0
            ].logprobs
        assert (record["scored_tokens"], record["logprob"]) == (len(logprobs), pytest.approx(sum(logprobs)))
        assert record["perplexity"] == pytest.approx(np.exp(-np.mean(logprobs)))
        every += logprobs
    result = ggrt.perplexity(model, path, assistant_only=True)
    assert result.value == found["perplexity"]["value"] == pytest.approx(np.exp(-np.mean(every)))
    assert (result.records, result.chunks, result.scored_tokens) == (found["records"], 2, len(every))
    assert f"PPL = {result.value:.4f}" in command("perplexity", "--assistant-only", "-f", path)


@pytest.mark.parametrize("keyword", ["assistant_only", "multiple_choice"])
def test_a_comparison_on_chats_or_tasks_is_the_commands(tmp_path, capfd, keyword):
    models = [TinyModel(keys={"llama.rope.freq_base": base}).path for base in (1e4, 9000.0, 100.0)]
    chat = [{"role": "user", "content": "Who ran?"}, {"role": "assistant", "content": "the rower"}]
    records = [
        {"messages": chat * n, "question": "Who" * n, "choices": ["a", "b"], "answer": 0} for n in (1, 2)
    ]
    (path := tmp_path / "records.json").write_text(json.dumps(records))
    assert (
        run(["compare", *map(str, models), f"--{keyword.replace('_', '-')}", "-f", str(path), "--json"]) == 0
    )
    expected, found = json.loads(capfd.readouterr().out), ggrt.compare(models, path, **{keyword: True})
    assert found.pairs == expected["pairs"] and len(found.pairs) == (4 if keyword == "multiple_choice" else 1)
    for row, model in zip(found.rows, [expected["base"], *expected["quants"]], strict=True):
        assert (row["records"], row.get("answers")) == (model["records"], model.get("answers"))
        assert row.get("accuracy") == model.get("accuracy", {}).get("value")
