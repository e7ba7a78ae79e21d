"""Check that lm-evaluation-harness, through `ggrt serve`, gives the scores that `ggrt perplexity` gives.

    python -m venv harness && harness/bin/pip install 'lm-eval[api]'
    python tools/check_harness.py -m model.gguf --harness harness/bin/lm_eval

Both score a file of HellaSwag's form: the one that -f names, or sums that are made up here. The harness adds
up a candidate's log-probabilities, whereas ggrt averages them from where the candidates part. So the
harness is given the shared start as its context, and its sums are divided by the candidates' tokens.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ggrt.evaluate.passages import Passage
from ggrt.evaluate.task_files import Task
from ggrt.evaluate.tasks import SUITES
from ggrt.runtime.header import Header
from ggrt.system import default_threads
from ggrt.tokenizer import Tokenizer
from tools.servers import GGRT, started

TOLERANCE = 1e-5  # of a mean log-probability. `ggrt perplexity` takes its logarithms in f32.
SUITE = SUITES["hellaswag"]
NUMBERS = "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"


def made_up_tasks(count: int) -> str:
    """Write sums that share a few examples as their start, as a few-shot task's do."""
    chance, lines = random.Random(0), []
    examples = " ".join(f"{_question(a, b)} {NUMBERS[a + b]} in all." for a in (1, 2, 4) for b in (2, 3, 5))
    for _ in range(count):
        first, second, right = chance.randint(1, 4), chance.randint(1, 5), chance.randrange(4)
        sums = chance.sample([each for each in range(1, 10) if each != first + second], 3)
        sums.insert(right, first + second)
        lines += [f"{examples} {_question(first, second)}", str(right)]
        lines += [f"{NUMBERS[each]} in all." for each in sums]
    return "\n".join(lines) + "\n"


def _question(first: int, second: int) -> str:
    return f"If you add {NUMBERS[first]} and {NUMBERS[second]}, you get"


def write_task(folder: Path, documents: list[dict[str, object]]) -> None:
    (folder / "documents.jsonl").write_text("".join(json.dumps(each) + "\n" for each in documents))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "documents.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "local.yaml").write_text(json.dumps(task))


def harness_sums(options: argparse.Namespace, folder: Path, flags: list[str]) -> list[list[float]]:
    """Run the harness on the folder's task, and return each candidate's log-probability."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder), "NO_PROXY": "127.0.0.1"}
    with started([*GGRT, "serve", *flags]) as port:
        model = f"base_url=http://127.0.0.1:{port}/v1/completions,tokenizer_backend=remote"
        command = [options.harness, "--model", "local-completions", "--model_args", model, "--batch_size", 16]
        command += ["--tasks", "local", "--include_path", folder, "--log_samples", "--output_path", folder]
        start = time.perf_counter()
        subprocess.run(list(map(str, command)), env=environment, check=True)
        print(f"the harness took {time.perf_counter() - start:.1f} s")
    (log,) = folder.rglob("samples_local_*.jsonl")
    samples = sorted(map(json.loads, log.read_text().splitlines()), key=lambda sample: sample["doc_id"])
    return [[float(total) for total, _ in sample["filtered_resps"]] for sample in samples]


def document(tokenizer: Tokenizer, task: Task, candidates: list[Passage]) -> dict[str, object]:
    """Cut a task's texts where their tokens part. The harness's remote tokenizer adds no BOS by itself."""
    choices = [b"".join(map(tokenizer.piece, each.targets)).decode() for each in candidates]
    opening = tokenizer.piece(tokenizer.bos, special=True).decode() if tokenizer.add_bos else ""
    context = opening + (task.before + task.options[0]).removesuffix(choices[0])
    return {"context": context, "choices": choices, "right": min(task.right)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", type=Path, required=True, metavar="GGUF")
    parser.add_argument("--harness", required=True, metavar="LM_EVAL", help="the harness's command")
    parser.add_argument("-f", type=Path, metavar="TASKS", help="as `ggrt perplexity --hellaswag` takes them")
    parser.add_argument("--tasks", type=int, default=40, help="how many (%(default)s)")
    parser.add_argument("-t", type=int, default=default_threads(), help="threads (%(default)s)")
    options = parser.parse_args()
    model, flags = Header.read(options.m), ["-m", str(options.m), "-t", str(options.t)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not (path := options.f):
            (path := folder / "tasks.txt").write_text(made_up_tasks(options.tasks))
        tasks = SUITE.tasks([path], options.tasks)
        candidates = [SUITE.candidates(task, model.tokenizer) for task in tasks]
        write_task(folder, list(map(partial(document, model.tokenizer), tasks, candidates)))
        sums = harness_sums(options, folder, flags)
        scoring = "--hellaswag", "--hellaswag-tasks", str(options.tasks), "-f", str(path), "--json"
        ours = json.loads(subprocess.check_output([*GGRT, "perplexity", *flags, *scoring]))["answers"]
    worst, same = 0.0, 0
    for totals, own, answer in zip(sums, candidates, ours, strict=True):
        means = [total / len(each.targets) for total, each in zip(totals, own, strict=True)]
        worst = max(worst, *(abs(a - b) for a, b in zip(means, answer["scores"], strict=True)))
        same += means.index(max(means)) == answer["choice"]
    print(f"{same} of {len(ours)} choices are the same, and scores differ by at most {worst:.2g}")
    sys.exit(not (same == len(ours) and worst <= TOLERANCE and all(map(math.isfinite, map(sum, sums)))))


if __name__ == "__main__":
    main()
