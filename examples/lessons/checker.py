"""Runs the checks in checks.py on your answers, and says what it finds."""

import importlib
import sys
import textwrap
import traceback
from pathlib import Path

from checks import EXERCISES, NotOwnWork, WrongAnswer

import minidl

for _path in sorted(Path(__file__).parent.glob("checks_*.py")):
    importlib.import_module(_path.stem)

_SOLUTIONS = str(Path(__file__).with_name("solutions"))
_OTHER_LIBRARIES = ("torch.", "jax.")


def variable(*shape):
    """A random float64 tensor that requires grad."""
    return minidl.randn(shape, dtype=minidl.float64).requires_grad_()


class Exercises:
    """Those of one lesson. A check prints its verdict and never stops the lesson."""

    def __init__(self, lesson):
        self.solved = dict.fromkeys(EXERCISES[lesson], False)
        self._lesson = lesson

    def check(self, answer):
        name = answer.__name__
        if name not in self.solved:
            raise ValueError(f"lesson {self._lesson} has no exercise {name}. Keep its name: {', '.join(self.solved)}.")
        self.solved[name], words = verdict(EXERCISES[self._lesson][name], answer)
        print(f"{name}: {words}")

    def report(self):
        left = [name for name, solved in self.solved.items() if not solved]
        print(f"{len(self.solved) - len(left)} of {len(self.solved)} exercises solved.")
        if left:
            print(f"Left to do: {', '.join(left)}")


def verdict(exercise, answer):
    """Whether `answer` is right, and the words for that."""
    function = answer.backward if isinstance(answer, type) else answer
    watched = _watched(function, exercise)
    if isinstance(answer, type):
        watched = type(answer.__name__, (answer,), {"backward": staticmethod(watched)})
    try:
        exercise.check(watched)
    except NotImplementedError as error:
        culprit = traceback.extract_tb(error.__traceback__)[-1].name
        return False, "not written yet." if culprit == function.__name__ else f"it needs {culprit} to be written first."
    except Exception as error:
        reason = str(error) if isinstance(error, WrongAnswer) else f"{type(error).__name__}: {error}"
        reason = "\n".join(filter(None, [_line_in(function, error), reason]))
        return False, f"not right yet.\n{textwrap.indent(reason, '  ')}"
    return True, "right."


def _line_in(function, error):
    """The line of the answer that led to the error, if one did and Python has its source."""
    frames = traceback.walk_tb(error.__traceback__)
    own = [(frame, line) for frame, line in frames if frame.f_code is getattr(function, "__code__", None)]
    return (traceback.StackSummary.extract(own[-1:])[0].line or None) if own else None


def _watched(function, exercise):
    """`function`, which now fails if it has a library do the exercise, under whatever name and however indirectly."""

    def watched(*arguments):
        calls, earlier = {}, sys.getprofile()

        def note(frame, event, _):
            if event == "call":
                calls.setdefault(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}", frame.f_code)

        sys.setprofile(note)
        try:
            result = function(*arguments)
        finally:
            sys.setprofile(earlier)
        for name, code in calls.items():
            if name.startswith(exercise.forbids + _OTHER_LIBRARIES) or code.co_filename.startswith(_SOLUTIONS):
                raise NotOwnWork(code.co_name, result)
        for needed in exercise.needs:
            if not any(name.endswith(f".{needed}") for name in calls):
                raise WrongAnswer(f"This exercise asks for an answer that calls {needed}().")
        if getattr(result, "rule", None):  # the part of the answer that runs later
            result.rule = _watched(result.rule, exercise)
        return result

    return watched
