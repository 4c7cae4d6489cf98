"""Marks submissions to a lesson with this folder's checks, on fresh inputs, and writes a CSV or Gradescope's JSON.

THIS RUNS THE STUDENTS' CODE, with your rights and with no sandbox. Use a container, or an account that holds nothing.
"""

import argparse
import contextlib
import csv
import json
import math
import os
import re
import secrets
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from checker import verdict
from checks import EXERCISES
from selection import load

import minidl

HERE = Path(__file__).resolve().parent
LESSONS = {int(path.name.partition("_")[0]): path for path in sorted(HERE.glob("[0-9]*_*.py"))}
MAX_MEMORY, MAX_NOTE = 2_000_000_000, 400


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lesson", type=lesson_number, help="its number, or its file's name")
    parser.add_argument("submissions", nargs="+", type=Path, help=".py or .ipynb files, or folders of them")
    parser.add_argument("--out", type=Path, metavar="FILE.csv")
    parser.add_argument("--gradescope", action="store_true", help="write results.json, here or beside --out")
    parser.add_argument("--weights", nargs="+", action="extend", default=[], metavar="NAME=POINTS", help="default: 1")
    parser.add_argument("--seconds", type=float, default=10, help="the time limit of each exercise (default: 10)")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9), help="repeats an earlier run's inputs")
    options = parser.parse_args(arguments)
    results = (options.out or Path("marks.csv")).with_name("results.json")
    try:
        if not (options.out.suffix.lower() == ".csv" if options.out else options.gradescope):
            raise ValueError("--out must name a .csv file, or else give --gradescope")
        if not (0 < options.seconds <= 3600 and options.seed >= 0):
            raise ValueError("--seconds must be above 0 and at most 3600, and --seed must not be negative")
        weights = weights_of(options.weights, EXERCISES[options.lesson])
        paths = list(dict.fromkeys(path for given in options.submissions for path in find(given, options.lesson)))
        if options.gradescope and len(paths) > 1:
            raise ValueError(f"Hand in one script or notebook, and not {', '.join(path.name for path in paths)}.")
        if options.out:
            options.out.open("a").close()  # fail now, and not after all the work
    except (OSError, ValueError) as error:
        if options.gradescope and results.parent.is_dir():  # that file is all that a student sees
            results.write_text(json.dumps({"score": 0, "output": str(error), "output_format": "text"}))
        parser.error(str(error))

    print(f"Running the code of {len(paths)} submissions, with --seed {options.seed}.", flush=True)
    rows, out_of = [["submission", "score", "out_of", *weights, "notes"]], total(weights.values())
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:  # a container may have far fewer cores than it sees
        marks = pool.map(lambda job: mark(*job, options), [(path, name) for path in paths for name in weights])
        for path in paths:
            verdicts = {name: next(marks) for name in weights}
            points = [weights[name] if is_right else 0 for name, (is_right, _) in verdicts.items()]
            notes = " | ".join(f"{name}: {words}" for name, (is_right, words) in verdicts.items() if not is_right)
            rows.append([as_text(str(path)), total(points), out_of, *points, as_text(notes)])
            print(f"{total(points)} of {out_of}  {str(path)!a}", flush=True)
    if options.out:
        with options.out.open("w", encoding="utf-8-sig", newline="") as file:  # the mark at its start tells Excel
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
        print(f"Wrote {options.out}.")
    if options.gradescope:
        tests = [
            {"name": name, "score": score, "max_score": weights[name], "output": words, "output_format": "text"}
            for score, (name, (_, words)) in zip(points, verdicts.items(), strict=True)
        ]
        results.write_text(json.dumps({"score": total(points), "tests": tests}, indent=1))
        print(f"Wrote {results}.")


def weights_of(texts, names):
    weights = dict.fromkeys(names, 1)
    for name, _, points in (text.partition("=") for text in texts):
        if name not in weights or not re.fullmatch(r"\d*\.?\d+", points):
            raise ValueError(f"--weights takes NAME=POINTS, such as {next(iter(names))}=2.5, for {', '.join(names)}")
        weights[name] = total([float(points)])
    return weights


def total(points):
    """A whole sum is written without a decimal point."""
    found = round(math.fsum(points), 6)
    return int(found) if found.is_integer() else found


def lesson_number(text):
    for number, path in LESSONS.items():
        if Path(text).stem in (str(number), path.stem):
            return number
    raise argparse.ArgumentTypeError(f"choose one of {', '.join(path.stem for path in LESSONS.values())}")


def find(given, lesson):
    """In a folder: all scripts and notebooks, but for hidden ones and copies of the course's other files."""
    if given.is_file():
        return [given]
    others = {path.stem for path in HERE.glob("*.py")} - {LESSONS[lesson].stem}
    found = [
        path
        for path in sorted(given.rglob("*"))
        if path.suffix.lower() in (".py", ".ipynb") and path.is_file() and path.stem not in others
        if not any(part.startswith(".") for part in path.relative_to(given).parts)
    ]
    if not found:
        raise ValueError(f"{given} is neither a file nor a folder with .py or .ipynb files for this lesson")
    return found


def as_text(cell):
    """A spreadsheet computes text that starts with one of these signs, unless an apostrophe comes first.

    Where the comma is the decimal mark, it also starts a new cell at each semicolon.
    """
    cell = "".join(character if character.isprintable() else " " for character in cell)
    return re.sub(r'(^|;)(?=[ "]*[-=+@])', r"\1'", cell)


def mark(path, name, options):
    """One exercise of one submission, in a process and a folder of its own: whether it is right, and why not."""
    environment = os.environ | {"MINIDL_KERNELS": "reference", "OMP_NUM_THREADS": "1", "MPLBACKEND": "agg"}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, [HERE, *sys.path]))
    job = json.dumps([options.lesson, str(path.resolve()), name, options.seed])
    command = [sys.executable, "-c", "import grade, json, sys; grade.judge(*json.loads(sys.argv[1]))", job]
    silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    seconds = options.seconds + EXERCISES[options.lesson][name].seconds
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            status = subprocess.run(command, cwd=folder, env=environment, timeout=seconds, **silent).returncode
        except subprocess.TimeoutExpired:
            return False, f"it did not finish in {seconds:g} s."
        try:
            is_right, words = json.loads(Path(folder, "verdict.json").read_bytes())
        except (OSError, ValueError):
            return False, f"it ended its process, with status {status}."
    return is_right is True, " ".join(words.split())[:MAX_NOTE]


def judge(lesson, path, name, seed):
    """This runs in the exercise's own process."""
    out = Path("verdict.json").resolve()
    with contextlib.suppress(ImportError, ValueError):  # only Linux enforces it
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    try:
        answer = load(name, LESSONS[lesson], Path(path))
    except Exception as error:
        result = False, f"it could not be loaded: {type(error).__name__}: {error}"
    else:
        minidl.manual_seed(seed)
        result = verdict(EXERCISES[lesson][name], answer)
    out.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
