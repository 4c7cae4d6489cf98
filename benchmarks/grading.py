"""Times grade.py on 100 submissions to lesson 5 with planted mistakes, and compares every mark with what was planted.

Run it from the repository's root: python -m benchmarks.grading
"""

import csv
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jupytext

from tests.examples.submissions import FOLDER, WRONG, filled_in

CRASHES = ["return 1 / 0", "import os; os._exit(1)", "raise SystemExit", "return (dy", "return input()"]
BUILT_ON = {"affine_backward": "batch_norm_backward", "layer_norm_backward": "batch_norm_backward"}


def plant(folder):
    """Write the submissions. Returns the right marks of each, by its file's name."""
    rng, expected = random.Random(0), {}
    for i in range(100):
        changes = {name: rng.choice(wrong) for name, wrong in WRONG[5].items() if rng.random() < 0.25}
        if i % 5 == 0:
            changes[rng.choice(list(WRONG[5]))] = None, rng.choice(CRASHES)
        if i % 20 == 1:
            changes[rng.choice(list(WRONG[5]))] = None, "while True: pass"
        path = folder / f"student{i:02}.{'ipynb' if i % 3 == 0 else 'py'}"
        jupytext.write(jupytext.reads(filled_in(5, changes), "py:percent"), path)
        expected[path.name] = {name: int(not changes.keys() & {name, BUILT_ON.get(name)}) for name in WRONG[5]}
    return expected


with tempfile.TemporaryDirectory() as name:
    expected, out = plant(Path(name)), Path(name, "marks.csv")
    start = time.perf_counter()
    subprocess.run([sys.executable, FOLDER / "grade.py", "5", name, "--out", out], check=True, stdout=subprocess.PIPE)
    seconds = time.perf_counter() - start
    rows = list(csv.DictReader(out.read_text("utf-8-sig").splitlines()))

found = {Path(row["submission"]).name: {name: int(row[name]) for name in WRONG[5]} for row in rows}
lost = sum(not mark for marks in expected.values() for mark in marks.values())
stopped = sum(row["notes"].count("did not finish") for row in rows)
print(f"{len(rows)} submissions in {seconds:.0f} s; {lost} exercises were wrong, and {stopped} of those never ended")
print(f"{sum(found.get(name) == marks for name, marks in expected.items())} of {len(expected)} got the right marks")
sys.exit(found != expected)
