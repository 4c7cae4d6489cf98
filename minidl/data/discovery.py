"""`load`: from a name or a path to the files, from the files to their reader, and from there to both splits."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath

import numpy as np

from minidl.data import cifar, downloads, folders, idx, images, npz, table
from minidl.data.doubts import note_doubts
from minidl.data.files import DataError, File, announce, check_size, is_archive, list_archive, list_folder, warn
from minidl.data.splits import Found, ImageData, Split, first_copies, hold_out, pixel_by_pixel, runs_pixel_by_pixel

_SAMPLE = Path(__file__).parent / "fashion-mnist-sample"
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_FASHION_LABELS_SHA256 = "657fbd221bfc9f4198cc14b5619cc33ec57c58dd0e47af4d99d6650759e869a7"  # of the 60,000, as bytes
_FORMATS = "IDX files, CIFAR batches, an .npz file, CSV tables, a folder of images a class, or an archive of these"

_ReadImages = Callable[[PurePath, list[File]], Found]


class _NoDataError(DataError):
    """Nothing at a path looks like a data set."""


def load(name_or_path: str | os.PathLike[str] = "sample", *, size: int | tuple[int, int] | None = None) -> ImageData:
    """Load an image classification data set into memory.

    `name_or_path` is "sample" (bundled), "mnist", "fashion-mnist", "cifar10" or "cifar100" (downloaded once), or the
    path of IDX files, CIFAR batches, an .npz file, CSV tables, a folder of images a class, or an archive of these.
    `size`, a side or (height, width), resizes every image.

    The result has `.train` and `.test`, each with `.images` (uint8, NCHW) and `.labels` (int64), and `.classes`.
    If the data has no test split, a tenth of each class is held out, with a warning.
    """
    return next(readings(name_or_path, size))


def readings(
    name_or_path: str | os.PathLike[str], size: int | tuple[int, int] | None, white: int = 255
) -> Iterator[ImageData]:
    """What `load` gives, and then what it gave before it knew of pixel order and copies, which stored runs ask for.

    `white` is as for `read_image`.
    """
    height_and_width = _check_size_argument(size)
    path, found = _find(name_or_path, partial(folders.read, size=height_and_width, white=white))
    train, test = found.train, found.test
    if is_reordered := found.is_flat and runs_pixel_by_pixel(train.images):
        announce(f"The colours in {path} run R, G, B pixel by pixel, and are read so")
        train = replace(train, images=pixel_by_pixel(train.images))
        test = test and replace(test, images=pixel_by_pixel(test.images))
    if test is None:
        train, test = hold_out(train, path, first_copies(train.images))
        warn(f"{path} has no test split, so {len(test)} of its {len(train) + len(test)} images are held out as one.")
    note_doubts(data := _joined(path, train, test, found, height_and_width), path)
    yield data
    if found.test is None:
        yield _joined(path, *hold_out(found.train, path, np.arange(len(found.train))), found, height_and_width)
    elif is_reordered:
        yield _joined(path, found.train, found.test, found, height_and_width)


def _joined(path: Path, train: Split, test: Split, found: Found, size: tuple[int, int] | None) -> ImageData:
    classes = found.classes or _default_classes(path, found.train, found.test)
    if size:
        train, test = (_resize(path, split, size) for split in (train, test))
    if train.images.shape[1:] != test.images.shape[1:]:
        raise DataError(
            f"{path}: training images have shape {train.images.shape[1:]} but test images {test.images.shape[1:]}. "
            "Do the files belong together?"
        )
    if (highest := max(train.labels.max(), test.labels.max())) >= len(classes):
        raise DataError(f"{path} has the label {highest} but only {len(classes)} class names. Copy the data again.")
    return ImageData(train, test, classes, found.white)


def _check_size_argument(size: int | tuple[int, int] | None) -> tuple[int, int] | None:
    match (size, size) if isinstance(size, int) else size:
        case None:
            return None
        case (int(height), int(width)) if height > 0 and width > 0:
            return height, width
    raise ValueError(f"size must be a positive number of pixels or (height, width), not {size!r}.")


def _find(name_or_path: str | os.PathLike[str], read_images: _ReadImages) -> tuple[Path, Found]:
    """A folder that holds data goes before a download of the same name."""
    path = Path(name_or_path).expanduser()
    if name_or_path == "sample":
        if path.is_dir():
            warn("'sample' means the bundled sample. For the folder of that name, write ./sample.")
        return _SAMPLE, _read_path(_SAMPLE, read_images)
    spelling = re.sub("[-_ ]", "", name_or_path.lower()) if isinstance(name_or_path, str) else None
    name = next((name for name in downloads.SOURCES if name.replace("-", "") == spelling), None)
    if name_or_path != "" and path.exists():
        try:
            return path, _read_path(path, read_images)
        except _NoDataError:
            if name is None:
                raise
    if name is None:
        raise FileNotFoundError(
            f"There is no file or folder '{name_or_path}', and no data set of that name. "
            f"The names are sample, {', '.join(downloads.SOURCES)}."
        )
    path = downloads.fetch(name)
    return path, _read_path(path, read_images)


def _read_path(path: Path, read_images: _ReadImages) -> Found:
    if path.is_dir():
        return _read_tree(path, list_folder(path), read_images)
    file = File.on_disk(path)
    if is_archive(path):
        return _read_tree(path, list_archive(file), read_images)
    if npz.accepts(file) and not npz.is_part(file):
        return npz.read([file])
    if table.accepts(file) or file.name.endswith(".txt"):
        return table.read([file])
    if not (idx.accepts(file) or cifar.accepts(file) or npz.accepts(file)):
        raise _NoDataError(f"{path} is not a kind of data that minidl reads. Give the path of {_FORMATS}.")
    # One file stands for the set that it belongs to.
    siblings = [File.on_disk(sibling) for sibling in sorted(path.parent.iterdir()) if sibling.is_file()]
    if npz.accepts(file):
        return npz.read([other for other in siblings if npz.home(other, siblings) == npz.home(file, siblings)])
    if idx.accepts(file):
        return idx.read([other for other in siblings if idx.accepts(other) and idx.home(other) == idx.home(file)])
    return cifar.read([other for other in siblings if cifar.accepts(other)])


def _read_tree(root: PurePath, files: list[File], read_images: _ReadImages, *, is_nested: bool = False) -> Found:
    """Read the one data set among `files`. Tables and archives count only if nothing more telling is there."""
    files = sorted(files, key=lambda file: file.path.parts)
    idx_sets = {idx.home(file) for file in files if idx.accepts(file)}
    cifar_sets = {file.path.parent for file in files if cifar.is_batch(file)}
    pictures = [file for file in files if folders.accepts(file)]
    npz_files = [file for file in files if npz.accepts(file)]
    tables = [file for file in files if table.accepts(file)]
    # Their size tells images with a list of labels beside them from a table with plots beside it.
    is_mostly_pictures = sum(file.size for file in pictures) > sum(file.size for file in npz_files + tables)
    if not idx_sets and not cifar_sets and is_mostly_pictures and folders.has_classes(root, pictures):
        return read_images(root, pictures)

    # An .npz beside the original files is taken for a converted copy of them.
    npz_sets = {npz.home(file, npz_files) for file in npz_files if file.path.parent not in idx_sets | cifar_sets}
    archives = [file for file in files if is_archive(file.path) and not is_nested]
    candidates = idx_sets | cifar_sets | npz_sets or {t.path.parent for t in tables} or {a.path for a in archives}
    if len(candidates) > 1:
        raise DataError(
            f"{root} holds several data sets. Name one, or a file of it: {', '.join(map(str, sorted(candidates)[:10]))}"
        )
    if idx_sets:
        return idx.read([file for file in files if idx.accepts(file)])
    if cifar_sets:
        return cifar.read([file for file in files if cifar.accepts(file) and file.path.parent in cifar_sets])
    if npz_files:
        return npz.read(npz_files)
    if tables:
        return table.read(tables)
    if archives:
        return _read_tree(archives[0].path, list_archive(archives[0]), read_images, is_nested=True)
    if pictures:
        raise _NoDataError(f"{root} {folders.NO_CLASSES}")
    raise _NoDataError(f"{root} holds no data that minidl reads. It looked for {_FORMATS}.")


def _default_classes(path: Path, train: Split, test: Split | None) -> list[str]:
    """Fashion-MNIST's files look just like MNIST's, so it is known by its folder's name or by its labels."""
    count = 1 + max(int(split.labels.max()) for split in (train, test) if split)
    name = path.parent.name if path.name == "raw" else path.name
    is_named = re.match(r"fashion[-_]?mnist($|\.|[-_](sample|train|test))", name, re.IGNORECASE)
    is_fashion = (
        is_named or hashlib.sha256(train.labels.astype("uint8").tobytes()).hexdigest() == _FASHION_LABELS_SHA256
    )
    return list(FASHION_CLASSES) if is_fashion and count <= 10 else [str(label) for label in range(count)]


def _resize(path: Path, split: Split, size: tuple[int, int]) -> Split:
    if split.images.shape[2:] == size:
        return split
    check_size(path, len(split) * split.images.shape[1] * size[0] * size[1])
    return replace(split, images=images.resize(split.images, *size))
