"""Warnings about data that can be read, but is probably not what its owner means."""

from pathlib import PurePath

import numpy as np

from minidl.data.files import warn
from minidl.data.splits import ImageData

_DARK = 16  # of 255


def note_doubts(data: ImageData, source: PurePath) -> None:
    if 0 < (peak := data.train.images[:100].max()) <= _DARK and (peak := data.train.images.max()) <= _DARK:
        warn(
            f"The images in {source} are nearly black: the brightest pixel is {peak} of 255. If they have fewer bits "
            "than their files, scale them to the full range and save them again."
        )
    counts = np.bincount(np.concatenate([data.train.labels, data.test.labels]), minlength=len(data.classes))
    if slips := _likely_slips(data.classes, counts):
        listed = ", ".join(f"{data.classes[label]!r} ({counts[label]})" for label in slips[:5])
        warn(
            f"{source} has labels with so few images that they may be slips: {listed}. "
            f"They count as classes, of which there are {len(data.classes):,}. If they are slips, mend them."
        )


def _likely_slips(classes: list[str], counts: np.ndarray) -> list[int]:
    """Rare labels that are another's name but for case or spaces, that follow a gap in the numbers, or stand alone."""
    present = np.flatnonzero(counts).tolist()
    usual, spellings = (
        np.median(counts[present]),
        {label: "".join(classes[label].casefold().split()) for label in present},
    )
    commonest = {spellings[label]: counts[label] for label in sorted(present, key=counts.__getitem__)}
    return [
        label
        for label in present
        if 2 * counts[label] <= commonest[spellings[label]]
        or (label > 1 and not counts[label - 1] and 2 * counts[label] <= usual)
        or (counts[label] == 1 and usual >= 20)
    ]
