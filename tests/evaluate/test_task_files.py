import gzip
import json
import struct

import pyarrow
import pytest
from pyarrow import parquet

from ggrt.errors import InputError
from ggrt.evaluate.task_files import read_hellaswag, read_multiple_choice, read_winogrande
from ggrt.evaluate.tasks import SUITES
from tests.cli.scoring import multiple_choice_file

HELLASWAG = "He rows\n2\nfar.\nfast.\nhome.\nwell.\n"
WINOGRANDE = '0,"Ann said ""no"", so _ left.",Ann,Bo,1\n1,The _ is full.,cup,jug,2\n'
CHOICES = multiple_choice_file([("Why?", ["So.", "No."], 1), ("Who?", ["I", "You", "We"], 0)])


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "tasks").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "tasks"

    return write


def contents(tasks):
    return [(task.before, task.options, task.after, set(task.right)) for task in tasks]


@pytest.mark.parametrize(
    "content",
    [
        HELLASWAG * 2,
        (HELLASWAG + "\n") * 2,
        (HELLASWAG * 2).replace("\n", "\r\n").encode("utf-16"),
        (HELLASWAG * 2).replace("\n", " \t\xa0\n "),
        gzip.compress(HELLASWAG.encode() * 2),
    ],
    ids=["clean", "blank lines", "windows", "spaces", "compressed"],
)
def test_hellaswag(file, content):
    task = ("He rows ", ("far.", "fast.", "home.", "well."), "", {2})
    assert contents(read_hellaswag(file(content))) == [task, task]


@pytest.mark.parametrize(
    "content",
    [
        WINOGRANDE,
        WINOGRANDE.rstrip(),
        "\ufeff" + WINOGRANDE.replace("\n", "\r\n,,,,\r\n"),
        "Exported today\nindex,sentence,choice1,choice2,answer\n" + WINOGRANDE,
        '0\t"Ann said ""no"", so _ left."\tAnn\tBo\t1\n1\tThe _ is full.\tcup\tjug\t2\n',
        "sep=;\nAnswer;Option 1;Option 2;Sentence\n"
        '1.0;Ann;Bo;Ann said "no", so _ left.\n2E+00;cup;jug;The _ is full.',
    ],
)
def test_winogrande(file, content):
    assert contents(read_winogrande(file(content))) == [
        ('Ann said "no", so ', ("Ann", "Bo"), " left.", {0}),
        ("The ", ("cup", "jug"), " is full.", {1}),
    ]


def test_multiple_choice(file):
    assert contents(read_multiple_choice(file(CHOICES))) == [
        ("Why? ", ("So.", "No."), "", {1}),
        ("Who? ", ("I", "You", "We"), "", {0}),
    ]
    assert read_multiple_choice(file(gzip.compress(CHOICES))) == read_multiple_choice(file(CHOICES))
    for size in range(len(CHOICES)):
        with pytest.raises(InputError, match="ends before"):
            read_multiple_choice(file(CHOICES[:size]))


def task(**fields):
    return json.dumps({"question": "Why?", "choices": ["So.", "No."], "answer": 1} | fields) + "\n"


@pytest.mark.parametrize(
    "content",
    [
        *(task(answer=answer) for answer in (1, 1.0, "1", "B", " b", "No.")),
        task(choices={"x": "So.", "y": "No."}, answer="Y"),
        task(choices={"x": "So.", "y": "No."}),
        task(choices={"text": ["So.", "No."], "label": ["1", "2"]}, answer="2"),
        task(choices={"text": ["So.", "No."], "label": [1, 2]}, answer=2),
        '{"id": 7, "Query": "Why?", "options": ["So.", "No."], "answerKey": "B"}',
        f"[{task()}]",
        task().encode("utf-16"),
        gzip.compress(task().encode()),
    ],
    ids=lambda _: "",
)
def test_records_in_any_usual_form(file, content):
    assert contents(read_multiple_choice(file(content))) == [("Why?", (" So.", " No."), "", {1})]


def test_parquet(tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist([json.loads(task(subject="logic"))]), tmp_path / "tasks")
    assert contents(read_multiple_choice(tmp_path / "tasks")) == [("Why?", (" So.", " No."), "", {1})]


def test_a_choices_text_wins_over_its_index_and_no_space_is_doubled(file):
    tasks = task(question="1 + 1 =\n", choices=[1, 2, 3], answer="2") + task(
        choices=[" a", "b", "b"], answer="b"
    )
    assert contents(read_multiple_choice(file(tasks))) == [
        ("1 + 1 =\n", ("1", "2", "3"), "", {1}),
        ("Why?", (" a", " b", " b"), "", {1, 2}),
    ]


def test_a_binary_file_may_start_like_json(file):
    for count in b"[{":
        assert len(read_multiple_choice(file(multiple_choice_file([("a", "bc", 0)] * count)))) == count


@pytest.mark.parametrize(
    ("suite", "content", "cause"),
    [
        ("hellaswag", "", "no tasks"),
        ("hellaswag", HELLASWAG + "She\n1\n", "line 7 has only 2"),
        ("hellaswag", HELLASWAG.replace("2", "4"), "line 1 has '4'"),
        ("winogrande", "id,sentence,option1,option2,answer\n", "no tasks"),
        ("winogrande", WINOGRANDE + "2,No blank.,a,b,1", "line 3 lacks the _"),
        ("winogrande", WINOGRANDE + "2,A _.,a,,1", "line 3 lacks an option"),
        ("winogrande", WINOGRANDE + "2,Well, a _.,a,b,1", "line 3"),
        ("winogrande", WINOGRANDE + "2,A _.,a,b,0", "line 3 has '0'"),
        ("winogrande", WINOGRANDE + "2,A _.,a", "line 3 has 3 columns"),
        ("winogrande", '0,"A _.,a,b,1\n1,"The _.",a,b,2', "line 2 ends a task of several lines"),
        ("multiple-choice", bytes(4), "no tasks"),
        ("multiple-choice", HELLASWAG, "binary multiple-choice"),
        ("multiple-choice", struct.pack("<3I", 2, 12, 12) + CHOICES[12:], "task 2 starts inside"),
        ("multiple-choice", multiple_choice_file([("Why?", ["So.", ""], 0)]), "task 1 has an empty"),
        ("multiple-choice", multiple_choice_file([("Why?", ["So."] * 101, 0)]), "limit is 100"),
        ("multiple-choice", task() + task(answer=2), "line 2 has 2 as its answer.*index from 0"),
        *(("multiple-choice", task(answer=odd), "as its answer") for odd in (None, True, -1, "C", 0.5, [1])),
        ("multiple-choice", task() + task()[:-9], "line 2 is not valid JSON"),
        ("multiple-choice", task() + "[]", 'line 2 has no "question"'),
        ("multiple-choice", task(question=" "), "as its question"),
        ("multiple-choice", task(question="\ud800"), "half of a Unicode"),
        ("multiple-choice", task(choices="ab"), "as its choices"),
        ("multiple-choice", task(choices=["a"]), "has 1 choices"),
        ("multiple-choice", task(choices=["a", None]), "None as a choice"),
        (
            "multiple-choice",
            task(choices=["1", "2"], answer="1") + task(answer="0"),
            "line 1: .* names another",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_faulty_task_is_named(file, suite, content, cause):
    with pytest.raises(InputError, match=cause):
        SUITES[suite].tasks([file(content)], None)
