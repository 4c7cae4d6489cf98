"""Write a trained run as an ONNX file, which other programs can run without minidl.

The file takes float32 pixels from 0 to 255, as (N, C, H, W) with any N, and gives a score for each class. It scales the
pixels itself, and its metadata hold the class names.
"""

import argparse
from pathlib import Path

from minidl.cli.options import add_run
from minidl.training import load_classifier


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("file", type=Path, metavar="FILE.onnx", help="the file to write")


def run(args: argparse.Namespace) -> None:
    if args.file.suffix.lower() != ".onnx":  # a slip must not overwrite a checkpoint
        raise ValueError(f"the file's name must end in .onnx, as in `minidl export RUN model.onnx`; got {args.file}")
    classifier = load_classifier(args.run, device=args.device, model=args.model, norm=args.norm)
    classifier.export(args.file)
    shape = ", ".join(map(str, classifier.inputs.shape))
    print(f"Wrote {args.file}: from pixels (N, {shape}), 0 to 255, to scores (N, {len(classifier.classes)})")
