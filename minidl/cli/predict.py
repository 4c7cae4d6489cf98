"""Classify image files with a trained run.

Images of any size and colour mode are resized as a whole to what the model was trained on, so crop a photo to its
subject first. For handwriting, pass --drawing: it finds the ink, and prepares it as MNIST's digits were prepared.
"""

import argparse
import glob
import os
import sys
import warnings
from pathlib import Path

import numpy as np

from minidl.cli.options import add_run
from minidl.data import read_image
from minidl.data.files import File
from minidl.training import Classifier, load_classifier
from minidl.training.drawings import read_drawing
from minidl.training.input_sheet import MOST_INPUTS, Seen, plot_inputs

_DARK, _LIGHT = 0.35, 0.5  # mean brightness, from 0 to 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="PNG, JPEG or other image files")
    parser.add_argument("--drawing", action="store_true", help="find the ink on any ground, crop it and centre it")
    parser.add_argument("--invert", action="store_true", help="swap dark and light, which --drawing does by itself")
    parser.add_argument("--top", type=int, default=1, metavar="K", help="show the K likeliest classes (default: 1)")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE.png", help="draw each input as the model saw it, with scores"
    )


def run(args: argparse.Namespace) -> int:
    if args.top < 1:
        raise ValueError(f"--top must be 1 or more, not {args.top}")
    paths = [path for pattern in args.images for path in _expanded(pattern)]
    plot = args.plot and args.plot.expanduser()
    if plot and (not plot.suffix or plot.resolve() in (Path(path).expanduser().resolve() for path in paths)):
        raise ValueError(
            f"--plot needs a file name such as seen.png that is not one of the images, but got {args.plot}"
        )
    classifier = load_classifier(args.run, device=args.device, model=args.model, norm=args.norm)
    inputs, status = classifier.inputs, 0
    seen: list[Seen] = []
    for path in paths:
        try:
            if args.drawing:
                image = read_drawing(File.on_disk(Path(path).expanduser()), inputs)
            else:
                image = _read_whole(path, classifier, args.invert)
        except (ValueError, OSError) as error:  # one bad file does not cost the others their answers
            print(f"minidl: error: {error}", file=sys.stderr)
            status = 1
            continue
        probabilities, answer = None, "blank, no ink was found"
        if image is not None:
            (probabilities,) = classifier.probabilities(image[None])
            best = np.argsort(-probabilities, kind="stable")[: args.top]
            answer = ", ".join(f"{classifier.classes[i]} ({probabilities[i]:.1%})" for i in best)
        print(f"{path}: {answer}")
        if plot and len(seen) < MOST_INPUTS:
            seen.append(Seen(Path(path).name, image, probabilities))
    if seen:
        plot_inputs(seen, classifier.classes, plot)
        print(f"Drew {plot}" + (f", with the first {len(seen)} images" if len(paths) > MOST_INPUTS else ""))
    return status


def _read_whole(path: str, classifier: Classifier, invert: bool) -> np.ndarray:
    image = read_image(path, classifier.inputs.shape, classifier.white)
    image = 255 - image if invert else image
    if np.mean(classifier.inputs.mean) < _DARK and _border(image).mean() / 255 > _LIGHT:
        remedy = f"Try {'it without ' if invert else ''}--invert, or --drawing if it is handwriting."
        warnings.warn(f"{path} reaches the model on a light ground, but it learned dark ones. {remedy}", stacklevel=1)
    return image


def _expanded(pattern: str) -> list[str]:
    """Windows' shells leave `*.png` to the program."""
    return [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern)) or [pattern]


def _border(image: np.ndarray) -> np.ndarray:
    return np.concatenate([image[:, [0, -1]], image[:, :, [0, -1]]], axis=None)
