import importlib
import json
import re
import runpy

import pytest

import minidl
from minidl.backend import seam
from tests.examples.submissions import FOLDER, LESSONS, WRONG, filled_in


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(FOLDER)

    def run(source):
        (tmp_path / "lesson.py").write_text(source, encoding="utf-8")
        with seam.reference_kernels():
            runpy.run_path("lesson.py", run_name="__main__")
        return capsys.readouterr().out

    return run


def cells(notebook):
    return [(cell["cell_type"], "".join(cell["source"])) for cell in notebook["cells"]]


def notebook_of(lesson):
    return json.loads(LESSONS[lesson].with_suffix(".ipynb").read_bytes())


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_notebook_is_its_script(lesson):
    made = pytest.importorskip("jupytext").read(LESSONS[lesson])
    assert cells(notebook_of(lesson)) == cells(made), "make the notebooks again, as docs/teaching.md says"


@pytest.mark.parametrize("lesson", LESSONS)
@pytest.mark.slow
def test_an_unsolved_notebook_runs_to_its_end_and_says_what_is_left(lesson, run):
    output = run("\n".join(source for kind, source in cells(notebook_of(lesson)) if kind == "code"))
    assert output.endswith(f"0 of {len(WRONG[lesson])} exercises solved.\nLeft to do: {', '.join(WRONG[lesson])}\n")
    assert output.count("not written yet") == len(WRONG[lesson])


@pytest.mark.parametrize("lesson", LESSONS)
@pytest.mark.slow
def test_the_solutions_pass(lesson, run):
    output = run(filled_in(lesson))
    assert output.endswith("{0} of {0} exercises solved.\n".format(len(WRONG[lesson])))
    if lesson == 0:
        assert "17 of 17 gradients agree" in output and "XOR: [-1.0, 1.0, 1.0, -1.0]" in output


@pytest.mark.parametrize(
    ("lesson", "name", "change"),
    [
        pytest.param(lesson, name, change, id=f"{name}: {change[2]}")
        for lesson, exercises in WRONG.items()
        for name, changes in exercises.items()
        for change in changes
    ],
)
def test_a_usual_wrong_answer_fails_with_advice_of_its_own(lesson, name, change, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    grade = importlib.import_module("grade")
    (path := tmp_path / "submission.py").write_text(filled_in(lesson, {name: change}), encoding="utf-8")
    minidl.manual_seed(0)
    with seam.reference_kernels():
        is_right, words = grade.verdict(grade.EXERCISES[lesson][name], grade.load(name, LESSONS[lesson], path))
    assert not is_right and change[2] in words


def test_an_error_in_an_answer_shows_its_line(run):
    output = run(filled_in(1, {"sigmoid_backward": ("x.sigmoid()", "x.sigmoid() @ dy[:2]")}))
    assert "sigmoid_backward: not right yet.\n  y = x.sigmoid() @ dy[:2]\n  ValueError: cannot multiply" in output


def test_the_first_lesson_points_at_pieces_that_the_engine_has():
    pieces = re.findall(r"`(\w+)` \| `(minidl/\S+)`", LESSONS[0].read_text("utf-8"))
    assert len(pieces) == 7
    for name, path in pieces:
        assert re.search(rf"(?m)^(def|class) {name}\b", (FOLDER.parents[1] / path).read_text("utf-8"))


def test_a_right_answer_may_be_a_list(run):
    assert "sigmoid_backward: right." in run(
        filled_in(1, {"sigmoid_backward": ("dy * y * (1 - y)", "list(dy * y * (1 - y))")})
    )


@pytest.mark.slow
def test_a_student_who_is_stuck_can_still_train_but_gets_no_mark_for_it(run):
    stages = [name for name in WRONG[8] if name != "classify"]
    source = filled_in(
        8,
        dict.fromkeys(stages, (None, "raise NotImplementedError"))
        | {"classify": ("0.01, 0.01, 0.01, 0.005, 0.002", "0.01,")},
    )
    output = run(source.replace("exercises.check(classify)", "from stand_ins import *\nexercises.check(classify)"))
    assert re.search(r"It got [78]\d.\d% right", output) and "0 of 7 exercises" in output
