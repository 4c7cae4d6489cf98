"""Image files in one folder a class, as in `train/cat/0001.png`, with or without the split folders."""

import re
from collections import Counter
from pathlib import PurePath
from typing import Any

import numpy as np

from minidl.data import images
from minidl.data.files import MAX_BYTES, DataError, File, announce, warn
from minidl.data.splits import Found, Split, class_name

NO_CLASSES = (
    "has images, but not in two class folders or more. "
    "Arrange them as CLASS/image.png, or as train/CLASS/image.png and test/CLASS/image.png."
)

_TRAIN = re.compile(r"(.*[-_ ])?train(ing)?([-_ ]?(set|data|images))?", re.IGNORECASE)
_TEST = re.compile(r"(.*[-_ ])?test(ing)?([-_ ]?(set|data|images))?", re.IGNORECASE)
_VALIDATION = re.compile(r"(.*[-_ ])?val(id|idation)?([-_ ]?(set|data|images))?", re.IGNORECASE)

_MANY_FILES = 2000

_Folders = dict[PurePath, list[File]]


def accepts(file: File) -> bool:
    return file.path.name.lower().endswith(images.SUFFIXES)


def has_classes(root: PurePath, files: list[File]) -> bool:
    """Whether images lie in two folders or more below `root`."""
    return len({file.path.parent for file in files} - {root}) > 1


def read(root: PurePath, files: list[File], size: tuple[int, int] | None, white: int) -> Found:
    """Read the image files below `root`. Labels follow the sorted folder names."""
    if unreadable := [file.path for file in files if not images.is_readable(file)]:
        message = f"Left out {len(unreadable)} image files, such as {unreadable[0]}. {images.EXPORT_ADVICE}"
        files = list(filter(images.is_readable, files))
        if not has_classes(root, files):
            raise DataError(message)
        warn(message)
    train, test = _find_splits(root, files)
    classes = list(dict.fromkeys(class_name(folder.name) for folder in train))
    label_of = {name: label for label, name in enumerate(classes)}
    for folder in test:
        if class_name(folder.name) not in label_of:
            raise DataError(f"{folder} is not a class of the training split. Rename the folder or move it away.")
    labelled = [(file, label_of[class_name(f.name)]) for part in (train, test) for f in part for file in part[f]]
    used = {file.path for file, _ in labelled}
    if left_out := [file.path for file in files if file.path not in used]:
        warn(f"Left out {len(left_out)} image files outside the two splits' class folders, such as {left_out[0]}.")

    pixels, white = _decode_all(root, [file for file, _ in labelled], size, white)
    labels = np.array([label for _, label in labelled], np.int64)
    count = sum(map(len, train.values()))
    return Found(
        Split(pixels[:count], labels[:count]), Split(pixels[count:], labels[count:]) if test else None, classes, white
    )


def _find_splits(root: PurePath, files: list[File]) -> tuple[_Folders, _Folders]:
    """The class folders of the training split, and those of the test split, which may be none."""
    top = _unwrap(_subfolders(root, files))
    # A split holds class folders. That tells it from a class called "train", as CIFAR-100 has one.
    nested = {folder: inner for folder in top if (inner := _subfolders(folder, top[folder]))}
    trains = [folder for folder in nested if _TRAIN.fullmatch(folder.name)]
    tests = [folder for name in (_TEST, _VALIDATION) for folder in nested if name.fullmatch(folder.name)]
    if len(trains) > 1:
        raise DataError(f"{root} has several training splits: {', '.join(map(str, trains))}. Name one of them.")
    train = _unwrap(nested[trains[0]]) if trains else top
    are_splits = all(any(name.fullmatch(folder.name) for name in (_TRAIN, _TEST, _VALIDATION)) for folder in train)
    if len(train) < 2 or are_splits or (tests and not trains):
        raise DataError(f"{root} {NO_CLASSES}")
    test = nested[tests[0]] if tests else {}
    is_wrapped = not {class_name(f.name) for f in test} & {class_name(f.name) for f in train}
    return train, _unwrap(test) if is_wrapped else test


def _subfolders(folder: PurePath, files: list[File]) -> _Folders:
    depth = len(folder.parts)
    by_name: dict[str, list[File]] = {}
    for file in files:
        if len(file.path.parts) > depth + 1:
            by_name.setdefault(file.path.parts[depth], []).append(file)
    return {folder / name: by_name[name] for name in sorted(by_name)}


def _unwrap(folders: _Folders) -> _Folders:
    """Step through folders that only wrap the rest, as the top folder of an archive does."""
    while len(folders) == 1 and (inner := _subfolders(*next(iter(folders.items())))):
        folders = inner
    return folders


def _decode_all(root: PurePath, files: list[File], size: tuple[int, int] | None, white: int) -> tuple[np.ndarray, int]:
    from tqdm import tqdm

    def progress(title: str) -> Any:
        return tqdm(files, desc=title, unit="file", delay=1, leave=False, disable=None)

    if len(files) > _MANY_FILES:
        announce(f"Reading {len(files):,} images in {root}")
    with progress("Measuring images") as each:
        modes, sizes = zip(*map(images.inspect, each), strict=True)
    is_grey = [mode in ("1", "L", "LA") or mode.startswith("I") for mode in modes]
    commonest, count = Counter(sizes).most_common(1)[0]
    shape = (1 if all(is_grey) else 3, *(size or commonest))
    if len(files) * shape[0] * shape[1] * shape[2] > MAX_BYTES:
        raise DataError(
            f"{root} is too large: {len(files):,} images of shape {shape} pass the limit of {MAX_BYTES // 2**30} GiB. "
            "Choose a smaller image size, such as size=64."
        )
    if size is None and count < len(files):
        warn(
            f"The images in {root} differ in size, so {len(files) - count} were resized to the commonest, "
            f"{commonest[0]} high and {commonest[1]} wide. To choose another, give an image size such as size=64."
        )
    white = images.white_of((file for file, mode in zip(files, modes, strict=True) if images.is_deep(mode)), white)
    pixels = np.empty((len(files), *shape), np.uint8)
    with progress("Reading images") as each:
        for index, file in enumerate(each):
            pixels[index] = images.decode(file, shape, white)
    # A grey set stays grey when an editor has saved some of it with a palette or as RGBA.
    if shape[0] == 3 and any(is_grey) and all((image == image[0]).all() for image in pixels):
        pixels = pixels[:, :1].copy()
    return pixels, white
