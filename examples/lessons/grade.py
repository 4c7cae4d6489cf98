"""Marks submissions to a lesson with this folder's checks, on fresh inputs, and writes a CSV.

THIS RUNS THE STUDENTS' CODE, with your rights and with no sandbox. Use a container, or an account that holds nothing.
"""

import argparse
import ast
import contextlib
import csv
import importlib.util
import json
import os
import re
import secrets
import subprocess
import symtable
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from checker import verdict
from checks import EXERCISES

import minidl

HERE = Path(__file__).resolve().parent
LESSONS = {int(path.name.partition("_")[0]): path for path in sorted(HERE.glob("[0-9]*_*.py"))}
MAX_BYTES, MAX_MEMORY, MAX_NOTE = 50_000_000, 2_000_000_000, 400


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lesson", type=lesson_number, help="its number, or its file's name")
    parser.add_argument("submissions", nargs="+", type=Path, help=".py or .ipynb files, or folders of them")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE.csv")
    parser.add_argument("--seconds", type=float, default=10, help="the time limit of each exercise (default: 10)")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9), help="repeats an earlier run's inputs")
    options = parser.parse_args(arguments)
    try:
        if options.out.suffix.lower() != ".csv":
            raise ValueError(f"--out must name a .csv file, not {options.out}")
        if not (0 < options.seconds <= 3600 and options.seed >= 0):
            raise ValueError("--seconds must be above 0 and at most 3600, and --seed must not be negative")
        paths = list(dict.fromkeys(path for given in options.submissions for path in find(given, options.lesson)))
        options.out.open("a").close()  # fail now, and not after all the work
    except (OSError, ValueError) as error:
        parser.error(str(error))

    print(f"Running the code of {len(paths)} submissions, with --seed {options.seed}.", flush=True)
    names = list(EXERCISES[options.lesson])
    rows = [["submission", "score", "out_of", *names, "notes"]]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:  # a container may have far fewer cores than it sees
        marks = pool.map(lambda job: mark(*job, options), [(path, name) for path in paths for name in names])
        for path in paths:
            verdicts = {name: next(marks) for name in names}
            points = [int(is_right) for is_right, _ in verdicts.values()]
            notes = " | ".join(f"{name}: {words}" for name, (is_right, words) in verdicts.items() if not is_right)
            rows.append([as_text(str(path)), sum(points), len(points), *points, as_text(notes)])
            print(f"{sum(points)} of {len(points)}  {str(path)!a}", flush=True)
    with options.out.open("w", encoding="utf-8-sig", newline="") as file:  # the mark at its start tells Excel
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    print(f"Wrote {options.out}.")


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
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            status = subprocess.run(command, cwd=folder, env=environment, timeout=options.seconds, **silent).returncode
        except subprocess.TimeoutExpired:
            return False, f"it did not finish in {options.seconds:g} s."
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


def load(name, lesson, submission):
    """Run only what the answer needs: the statements that define it and the names that it uses, and so on.

    A name that the submission does not define comes from the lesson, so a file may hold the answers alone.
    """
    given, own = statements(lesson, name), statements(submission, name)
    defined = set().union(*(binds for _, binds, _ in own))
    candidates = [each for each in given if not each[1] <= defined] + own
    needed, size = {name, "*"}, 0
    while size < len(needed):
        size = len(needed)
        needed = needed.union(*(uses for _, binds, uses in candidates if binds & needed))
    namespace = {"__name__": "submission"}
    for source, binds, _ in candidates:
        if binds & needed:
            try:
                exec(source, namespace)
            except Exception:  # as in a notebook, the next cell may still work
                if name in binds:
                    raise
    return namespace[name]


def statements(path, name):
    """Each statement at the top level of a script or notebook: its source, the names that it binds and that it uses."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"the file is larger than {MAX_BYTES // 10**6} MB")
    if path.suffix.lower() == ".ipynb":
        cells = ["".join(x["source"]) for x in json.loads(path.read_bytes())["cells"] if x["cell_type"] == "code"]
    else:
        cells = re.split(r"(?m)^# %%.*", importlib.util.decode_source(path.read_bytes()))
    found, fault = [], None
    for part in (part for cell in cells for part in parts(cell)):
        try:
            for node in ast.parse(part).body:
                found.append((source := ast.unparse(node), *names_in(source)))
                fault = None if name in found[-1][1] else fault
        except SyntaxError as error:
            if re.search(rf"(?m)^(def|class) {name}\b", part):
                fault = SyntaxError(f"{error.msg}: {(error.text or '').strip()}")
    if fault:
        raise fault
    return found


def parts(cell):
    """The cell without a notebook's own commands. If it has a syntax error, it is cut so that the rest survives."""
    cell = re.sub(r"(?m)^[%!].*", "", cell)
    try:
        ast.parse(cell)
    except SyntaxError:
        return re.split(r"(?m)^(?=[A-Za-z_])", cell)
    return [cell]


def names_in(source):
    """The global names that a statement binds, and those that it uses."""
    tables = [symtable.symtable(source, "submission", "exec")]
    binds = {x.get_name() for x in tables[0].get_symbols() if x.is_assigned() or x.is_imported()}
    for table in tables:
        tables += table.get_children()
    uses = {x.get_name() for table in tables for x in table.get_symbols() if x.is_global() and x.is_referenced()}
    return binds | ({"*"} if source.endswith("import *") else set()), uses


if __name__ == "__main__":
    main()
