"""Data sets in torchvision's folders. A sample is a Pillow image and its label, each passed through its transform."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from minidl.data import Dataset, cifar, downloads, idx, images
from minidl.data.discovery import FASHION_CLASSES
from minidl.data.files import DataError, File, is_litter, list_archive, list_folder
from minidl.tensor import Tensor

__all__ = ["CIFAR10", "CIFAR100", "MNIST", "FakeData", "FashionMNIST", "ImageFolder"]

_Root = str | os.PathLike[str]
_Transform = Callable[[Any], Any] | None
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class _Images(Dataset[tuple[Any, Any]]):
    classes: list[str]

    def __init__(self, root: _Root, transform: _Transform, target_transform: _Transform) -> None:
        self.root, self.transform, self.target_transform = os.path.expanduser(root), transform, target_transform

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}

    def _transformed(self, image: Any, label: Any) -> tuple[Any, Any]:
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} images, root={self.root!r}, transform={self.transform!r})"


class _Published(_Images):
    """A set that is held in memory. Scripts may replace its `data` and `targets`."""

    data: Any
    targets: Any
    _name: str  # in `downloads.SOURCES`

    def __init__(
        self,
        root: _Root,
        train: bool = True,
        transform: _Transform = None,
        target_transform: _Transform = None,
        download: bool = False,
    ) -> None:
        super().__init__(root, transform, target_transform)
        self.train = train
        if not (files := self._files()):
            if not download:
                raise RuntimeError(
                    f"{self._folder.resolve()} holds no {type(self).__name__} files. Pass download=True, or put "
                    f"{', '.join(downloads.SOURCES[self._name].sha256)} there."
                )
            downloads.fetch(self._name, self._folder)
        self._read(sorted(files or self._files(), key=lambda file: file.path))

    @property
    def _folder(self) -> Path:
        return Path(self.root)

    def _files(self) -> list[File]:
        raise NotImplementedError

    def _read(self, files: list[File]) -> None:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        return self._transformed(Image.fromarray(_array(self.data)[index]), int(_array(self.targets)[index]))


class MNIST(_Published):
    """The IDX files in `root/MNIST/raw`, gzipped or not. `data` is a uint8 tensor (N, 28, 28), `targets` is (N,)."""

    _name, _folder_name = "mnist", "MNIST"
    classes = [f"{digit} - {word}" for digit, word in enumerate(_DIGITS)]  # noqa: RUF012

    @property
    def _folder(self) -> Path:
        return Path(self.root, self._folder_name, "raw")

    def _files(self) -> list[File]:
        files = list(filter(idx.accepts, list_folder(self._folder))) if self._folder.is_dir() else []
        return files if idx.is_complete(files, self.train) else []

    def _read(self, files: list[File]) -> None:
        split = idx.read_split(files, self.train)
        self.data, self.targets = Tensor(split.images[:, 0]), Tensor(split.labels)

    # Older spellings, which many tutorials use.
    train_data = test_data = property(lambda self: self.data)
    train_labels = test_labels = property(lambda self: self.targets)


class FashionMNIST(MNIST):
    """As `MNIST`, in `root/FashionMNIST/raw`."""

    _name, _folder_name = "fashion-mnist", "FashionMNIST"
    classes = list(FASHION_CLASSES)  # noqa: RUF012


class CIFAR10(_Published):
    """`root/cifar-10-batches-py`, the binary version, or the archive of either.

    `data` is a uint8 NumPy array (N, 32, 32, 3), and `targets` is a list.
    """

    _name = "cifar10"
    _places = ("cifar-10-batches-py", "cifar-10-batches-bin", "cifar-10-python.tar.gz", "cifar-10-binary.tar.gz")

    def _files(self) -> list[File]:
        for path in filter(Path.exists, map(self._folder.joinpath, self._places)):
            files = list_folder(path) if path.is_dir() else list_archive(File.on_disk(path))
            if any(map(cifar.is_batch, files)):
                return list(filter(cifar.accepts, files))
        return []

    def _read(self, files: list[File]) -> None:
        split = cifar.read_train(files) if self.train else cifar.read_test(files)
        if split is None:
            raise FileNotFoundError(f"{files[0].path.parent} lacks the test batch. Unpack the archive again.")
        self.data, self.targets = split.images.transpose(0, 2, 3, 1), split.labels.tolist()
        self.classes = cifar.read_names(files) or [str(label) for label in range(max(self.targets) + 1)]


class CIFAR100(CIFAR10):
    """As `CIFAR10`, in `root/cifar-100-python`, with the 100 fine labels."""

    _name = "cifar100"
    _places = ("cifar-100-python", "cifar-100-binary", "cifar-100-python.tar.gz", "cifar-100-binary.tar.gz")


class ImageFolder(_Images):
    """The images below `root/CLASS`, each read when it is asked for. Labels follow the sorted names of the folders.

    `samples` lists each path with its label. `is_valid_file` picks the paths, and `loader` reads one, by default as
    `minidl.data.load` does, in RGB.
    """

    def __init__(
        self,
        root: _Root,
        transform: _Transform = None,
        target_transform: _Transform = None,
        loader: Callable[[str], Any] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        super().__init__(root, transform, target_transform)
        self.loader = loader or self._open_as_rgb
        self.classes = sorted(each.name for each in os.scandir(self.root) if each.is_dir() and not is_litter(each.name))
        if not self.classes:
            raise FileNotFoundError(f"{self.root} has no class folders. Arrange the images as CLASS/image.png.")
        self.samples: list[tuple[str, int]] = []
        for label, name in enumerate(self.classes):
            folder = os.path.join(self.root, name)
            paths = list(filter(is_valid_file or _is_image, _paths_below(folder)))
            if not (paths or allow_empty):
                raise FileNotFoundError(f"{folder} holds no images. Move it away, or pass allow_empty=True.")
            self.samples += [(path, label) for path in paths]
        self.imgs, self.targets = self.samples, [label for _, label in self.samples]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        path, label = self.samples[index]
        return self._transformed(self.loader(path), label)

    def _open_as_rgb(self, path: str) -> Image.Image:
        return images.as_shown(File.on_disk(Path(path)), "RGB", lambda: self._white)

    @cached_property
    def _white(self) -> int:
        white = 255
        for path, _ in self.samples:
            with suppress(DataError):  # a damaged file is reported when it is asked for
                if images.is_deep(images.inspect(file := File.on_disk(Path(path)))[0]):
                    white = images.white_of([file], white)
        return white


class FakeData(_Images):
    """Noise with random labels, for trying a script without data. An index always gives the same sample."""

    def __init__(
        self,
        size: int = 1000,
        image_size: tuple[int, int, int] = (3, 224, 224),
        num_classes: int = 10,
        transform: _Transform = None,
        target_transform: _Transform = None,
        random_offset: int = 0,
    ) -> None:
        super().__init__("", transform, target_transform)
        self.size, self.image_size, self.num_classes, self.random_offset = size, image_size, num_classes, random_offset

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        rng, (C, H, W) = np.random.default_rng(range(self.size)[index] + self.random_offset), self.image_size
        image = Image.fromarray(rng.integers(256, size=(H, W) if C == 1 else (H, W, C), dtype=np.uint8))
        return self._transformed(image, int(rng.integers(self.num_classes)))


def _array(values: Any) -> Any:
    """Indexing a bare array costs far less than an op, which matters once a sample."""
    return values.numpy() if isinstance(values, Tensor) else values


def _is_image(path: str) -> bool:
    return path.lower().endswith(images.SUFFIXES)


def _paths_below(top: str) -> list[str]:
    """In torchvision's order, without hidden files and other litter."""
    names_by_folder = {}
    for folder, subfolders, names in os.walk(top, followlinks=True):
        subfolders[:] = [name for name in subfolders if not (is_litter(name) or _leads_back(Path(folder, name)))]
        names_by_folder[folder] = sorted(name for name in names if not is_litter(name))
    return [os.path.join(folder, name) for folder in sorted(names_by_folder) for name in names_by_folder[folder]]


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and any(map(folder.samefile, folder.parents))
