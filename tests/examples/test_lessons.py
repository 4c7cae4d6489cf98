import ast
import runpy
from pathlib import Path

import pytest

from minidl.backend import seam

FOLDER = Path(__file__).parents[2] / "examples" / "lessons"

# For each exercise, a slip that a student might make: right text, wrong text, and what the check must say.
SLIPS = {
    "1_chain_rule": {
        "sigmoid_backward": ("dy * y * (1 - y)", "y * (1 - y)", "the same whatever gradient comes in"),
        "divide_backward": ("-dy * a", "dy * a", "wrong sign"),
        "used_twice_backward": ("dy * x.sin() + ", "", "used more than once"),
    },
    "2_broadcasting_and_matmul": {
        "scale_rows_backward": ("(dy * x).sum(1, keepdim=True)", "dy * x", "Sum over the axes"),
        "linear_backward": ("dy.sum(0)", "dy.mean(0)", "not their mean"),
        "unbroadcast": ("sum(axis, keepdim=True)", "sum(axis)", "Expected shape (2, 1, 4), got (2, 4)"),
    },
    "3_softmax_cross_entropy": {
        "safe_log_softmax": ("z.amax(1, keepdim=True)", "z.amax()", "a row's own maximum"),
        "softmax_backward": ("p * (dy - (dy * p).sum(1, keepdim=True))", "dy * p * (1 - p)", "paths are missing"),
        "TemperedCrossEntropy": (" / ctx.temperature", "", "2.5 times"),
    },
    "4_convolution": {
        "input_gradient": (".flip(2, 3)", "", "Flip the taps"),
        "strided_backward": ("dx[window] +=", "dx[window] =", "paths are missing"),
        "max_pool_backward": ("dy.view(-1, 1)", "dy", "return (winners * dy).flatten()\n  ValueError: mul of shapes"),
    },
    "5_batch_norm": {
        "affine_backward": ("dy * weight", "dy", "Undo the add and the product"),
        "layer_norm_backward": ("fused_backward(dy.T, x.T).T", "fused_backward(dy, x)", "along axis 1"),
        "rms_norm_backward": ("(dy - y *", "(dy + y *", "subtract the one through s"),
    },
    "6_second_derivatives": {
        "hessian_times": (", create_graph=True", "", "first gradient must be on the tape"),
        "largest_stable_rate": ("2 * features.T", "features.T", "the 2 from the square"),
        "Cube": ("x**2", "x.detach() ** 2", "second derivative"),
    },
}


def filled_in(lesson, answers):
    """The lesson's source, with each `raise NotImplementedError` replaced by the body of its answer."""

    def exercises(source):
        definitions = [node for node in ast.parse(source).body if getattr(node, "name", None) in SLIPS[lesson]]
        return {node.name: node.body[-1] if isinstance(node, ast.ClassDef) else node for node in definitions}

    source = (FOLDER / f"{lesson}.py").read_text()
    lines, bodies = source.splitlines(), exercises(answers)
    for name, stub in reversed(exercises(source).items()):
        assert lines[stub.end_lineno - 1].strip() == "raise NotImplementedError"
        lines[stub.end_lineno - 1 : stub.end_lineno] = answers.splitlines()[
            bodies[name].lineno : bodies[name].end_lineno
        ]
    return "\n".join(lines)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(FOLDER)

    def run(source):
        (tmp_path / "lesson.py").write_text(source)
        with seam.reference_kernels():
            runpy.run_path("lesson.py", run_name="__main__")
        return capsys.readouterr().out

    return run


def test_every_lesson_is_tested():
    assert sorted(path.stem for path in FOLDER.glob("[0-9]*.py")) == list(SLIPS)


@pytest.mark.parametrize("lesson", SLIPS)
def test_an_unsolved_lesson_runs_to_its_end_and_says_what_is_left(lesson, run):
    output = run((FOLDER / f"{lesson}.py").read_text())
    assert output.endswith(f"0 of 3 exercises solved.\nLeft to do: {', '.join(SLIPS[lesson])}\n")
    assert output.count("not written yet") == 3


@pytest.mark.parametrize("lesson", SLIPS)
def test_the_solutions_pass(lesson, run):
    assert run(filled_in(lesson, (FOLDER / "solutions" / f"{lesson}.py").read_text())).endswith(
        "3 of 3 exercises solved.\n"
    )


@pytest.mark.parametrize("lesson", SLIPS)
def test_each_exercise_rejects_a_slip_and_says_why(lesson, run):
    answers = (FOLDER / "solutions" / f"{lesson}.py").read_text()
    for right, wrong, _ in SLIPS[lesson].values():
        assert answers.count(right) == 1
        answers = answers.replace(right, wrong)
    verdicts = run(filled_in(lesson, answers)).split(": not right yet.")[1:]
    for verdict, (_, _, message) in zip(verdicts, SLIPS[lesson].values(), strict=True):
        assert message in verdict
