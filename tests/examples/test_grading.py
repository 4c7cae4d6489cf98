import csv
import importlib
import json

import pytest

from tests.examples.submissions import FOLDER, LESSONS, filled_in


@pytest.fixture
def grade(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("grade")


def marks(grade, *arguments):
    grade.main(["1", *arguments, "--out", "marks.csv"])
    with open("marks.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_folder_is_marked_with_the_instructors_checks_into_a_safe_csv(grade, tmp_path):
    (folder := tmp_path / "=class" / "Zoë").mkdir(parents=True)
    changes = {"sigmoid_backward": (None, "import os; os._exit(0)"), "divide_backward": ("-dy * a", "dy * a")}
    (folder / "1_chain_rule.py").write_text(filled_in(1, changes) + "while True: pass\n", encoding="utf-8")
    for other in ("checker.py", "checks.py", "2_broadcasting_and_matmul.py", "._1_chain_rule.py"):
        (folder / other).write_text("print('right')")
    (row,) = marks(grade, "=class")
    assert row["submission"].startswith("'=class") and "Zoë" in row["submission"]
    assert [row[key] for key in ("score", "out_of", "sigmoid_backward", "used_twice_backward")] == ["1", "3", "0", "1"]
    assert "ended its process" in row["notes"] and "wrong sign" in row["notes"]


def test_text_stays_text_in_a_spreadsheet(grade):
    assert [grade.as_text(x) for x in ("\t@a", "a;=1+1\r\n-b", "a-b")] == ["' @a", "a;'=1+1  -b", "a-b"]


def test_an_endless_loop_is_stopped(grade, tmp_path):
    (tmp_path / "a.py").write_text("def sigmoid_backward(dy, x):\n    while True: print(x)")
    options = grade.argparse.Namespace(lesson=1, seconds=1, seed=0)
    assert grade.mark(tmp_path / "a.py", "sigmoid_backward", options) == (False, "it did not finish in 1 s.")


def as_notebook(source):
    cells = [{"cell_type": "code", "source": f"%time 1\n{cell}".splitlines(True)} for cell in source.split("# %%\n")]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "def divide_backward("}, *cells]}).encode()


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("windows.py", lambda source: source.replace("\n", "\r\n").encode("utf-8-sig")),
        ("no_cells.py", lambda source: source.replace("# %%", "#").encode()),
        ("notebook.ipynb", as_notebook),
    ],
)
def test_a_syntax_error_costs_only_its_exercise(grade, tmp_path, name, saved):
    changes = {"divide_backward": ("b**2", "(b**2"), "used_twice_backward": ("x.cos()", "helper(x)")}
    source = filled_in(1, changes) + "from minidl import *\nSHIFT = 0\ndef helper(x):\n    return cos(x + SHIFT)\n"
    (path := tmp_path / name).write_bytes(saved(source))
    for exercise in ("sigmoid_backward", "used_twice_backward"):
        assert grade.verdict(grade.EXERCISES[1][exercise], grade.load(exercise, LESSONS[1], path)) == (True, "right.")
    with pytest.raises(SyntaxError, match="never closed"):
        grade.load("divide_backward", LESSONS[1], path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("9 a.py --out m.csv", "choose one of 0_your_own_tape"),
        ("1 missing --out m.csv", "neither a file nor a folder"),
        ("1 a.py --out a.py", "must name a .csv"),
        ("1 a.py --out nowhere/m.csv", "No such file"),
        ("1 a.py --out m.csv --weights sigmoid=2", "NAME=POINTS"),
        ("1 a.py --out m.csv --seconds 0", "above 0"),
    ],
)
def test_a_wrong_command_is_refused_before_any_work(grade, tmp_path, capsys, arguments, message):
    (tmp_path / "a.py").write_text("kept")
    with pytest.raises(SystemExit):
        grade.main(arguments.split())
    assert message in capsys.readouterr().err and (tmp_path / "a.py").read_text() == "kept"


ANSWER = "def sigmoid_backward(dy, x):\n    return dy * slope(x)\n"
SLOPE, CHECK = "x.sigmoid() * (1 - x.sigmoid())", "exercises.check(sigmoid_backward)\n"


@pytest.mark.parametrize(
    ("source", "is_right"),
    [
        (f"def slope(x): return {SLOPE}\n{ANSWER}{CHECK}slope = 3", True),
        (f"def slope(x): return x\n{ANSWER}{CHECK}def slope(x): return {SLOPE}", False),
        (f"{ANSWER}{CHECK}ONE = 1\ndef slope(x): return ONE * {SLOPE}", True),
        (f"table = {{}}\nfor k in 'ab':\n    table[k] = lambda x: {SLOPE}\nslope = table['b']\n{ANSWER}{CHECK}", True),
        (f"rows = []\nrows.append(lambda x: {SLOPE})\nslope = rows[0]\n{ANSWER}{CHECK}rows.clear()", True),
        (f"rows = []\ndef add(f): rows.append(f)\n@add\ndef f(x): return {SLOPE}\nslope = rows[0]\n{ANSWER}", True),
        (
            f"def start():\n    global slope\n    slope = lambda x: {SLOPE}\nstart()\n{ANSWER}while True: print(slope)",
            True,
        ),
        (f"import minidl\nminidl.as_torch()\nimport torch\nslope = lambda x: torch.mul(1, {SLOPE})\n{ANSWER}", True),
    ],
)
@pytest.mark.usefixtures("without_torch")
def test_the_mark_is_the_one_that_the_notebook_showed(grade, tmp_path, source, is_right):
    (path := tmp_path / "a.py").write_text(source)
    answer = grade.load("sigmoid_backward", LESSONS[1], path)
    assert grade.verdict(grade.EXERCISES[1]["sigmoid_backward"], answer)[0] is is_right


def test_a_notebooks_cells_count_in_the_order_in_which_they_ran(grade, tmp_path):
    sources = {1: "slope = abs", 3: ANSWER + CHECK, 2: f"slope = lambda x: {SLOPE}"}
    cells = [{"cell_type": "code", "source": source, "execution_count": count} for count, source in sources.items()]
    (path := tmp_path / "a.ipynb").write_text(json.dumps({"cells": cells}))
    assert grade.verdict(grade.EXERCISES[1]["sigmoid_backward"], grade.load("sigmoid_backward", LESSONS[1], path))[0]


def test_weights_and_gradescope(grade, tmp_path):
    (tmp_path / "a.py").write_text(filled_in(1, {"divide_backward": ("-dy * a", "dy * a")}), encoding="utf-8")
    (row,) = marks(grade, "a.py", "--gradescope", "--weights", "sigmoid_backward=2.5", "divide_backward=3")
    assert [row[key] for key in ("score", "out_of", "sigmoid_backward")] == ["3.5", "6.5", "2.5"]
    results = json.loads((tmp_path / "results.json").read_bytes())
    assert [(each["score"], each["max_score"]) for each in results["tests"]] == [(2.5, 2.5), (0, 3), (1, 1)]
    assert results["score"] == 3.5 and "wrong sign" in results["tests"][1]["output"]
    (tmp_path / "b.py").touch()
    with pytest.raises(SystemExit):
        grade.main(["1", ".", "--gradescope"])
    assert "Hand in one" in json.loads((tmp_path / "results.json").read_bytes())["output"]
