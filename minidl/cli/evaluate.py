"""Test a trained run: accuracy by class, a confusion matrix and the worst mistakes.

The two pictures go into the run's folder as confusion.png and mistakes.png.
"""

import argparse
from pathlib import Path

import numpy as np

from minidl.cli.options import add_run, add_shifts
from minidl.explain.table import aligned
from minidl.lab.adaptation import ShiftedTests
from minidl.lab.results import gathered
from minidl.training import load_classifier, plots
from minidl.training.checkpoint import checkpoint_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--data", metavar="NAME|PATH", help="use this data's test split (default: the run's own data)")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="put the pictures here instead")
    add_shifts(parser)


def run(args: argparse.Namespace) -> None:
    shifted = ShiftedTests.parse(args.corruptions, args.adapt)
    classifier = load_classifier(args.run, device=args.device, model=args.model, norm=args.norm)
    test, classes = classifier.test_split(args.data), classifier.classes
    probabilities = classifier.probabilities(test.images)
    guesses = probabilities.argmax(1)

    counts = np.bincount(test.labels, minlength=len(classes))
    correct = np.bincount(test.labels[guesses == test.labels], minlength=len(classes))
    rows = [*zip(classes, counts, correct, strict=True), ("all", counts.sum(), correct.sum())]
    width = max(len(name) for name in ["class", *classes])
    print(f"{'class':{width}}  images  accuracy")
    for name, count, right in rows:
        if count:
            print(f"{name:{width}}  {count:6}  {right / count:8.2%}")

    if shifted.corruptions:
        lines = gathered(shifted.measure(classifier, test), lambda shift: shift[:2])
        table = [[*map(str, each[0][:2]), *(f"{shift.accuracy:.2%}" for shift in each)] for each in lines.values()]
        print("", *aligned([["corruption", "severity", *(f"adapt: {way}" for way in shifted.ways)], *table]), sep="\n")

    folder = (args.out or checkpoint_path(args.run).parent).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    plots.plot_confusion(test.labels, guesses, classes, folder / "confusion.png")
    plots.plot_mistakes(test, probabilities, classes, folder / "mistakes.png")
    print(f"Drew {folder / 'confusion.png'} and {folder / 'mistakes.png'}")
