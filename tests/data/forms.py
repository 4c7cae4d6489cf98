"""One small data set, and writers that store it in each form in which people hold data."""

import gzip
import pickle
import shutil
import struct

import numpy as np
from PIL import Image

from minidl.data import ImageData, Split, load

CLASSES = [str(label) for label in range(10)]


def make_data(shape):
    """Sorted by label, since a folder a class cannot keep another order."""
    rng = np.random.default_rng(0)
    train, test = (
        Split(rng.integers(256, size=(10 * each, *shape), dtype=np.uint8), np.repeat(np.arange(10), each))
        for each in (3, 1)
    )
    return ImageData(train, test, CLASSES)


GREY, COLOUR = make_data((1, 28, 28)), make_data((3, 32, 32))


def tinted_clothes():
    """Colour images that are smooth, as real ones are: 30 to train on and 10 to test with, of two classes."""
    tints = np.random.default_rng(0).uniform(0.3, 1, (40, 3, 1, 1))
    images, labels = (load().test.images[:40] * tints).astype(np.uint8), np.arange(40) % 2
    return ImageData(Split(images[:30], labels[:30]), Split(images[30:], labels[30:]), ["0", "1"])


def assert_same(found, expected):
    for split, wanted in ((found.train, expected.train), (found.test, expected.test)):
        np.testing.assert_array_equal(split.images, wanted.images, strict=True)
        np.testing.assert_array_equal(split.labels, wanted.labels, strict=True)
        assert split.images.flags.writeable and split.images.flags.c_contiguous


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def idx_bytes(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def write_idx(folder, data=GREY, name="{}-{}-idx{}-ubyte", packed=False):
    for prefix, split in (("train", data.train), ("t10k", data.test)):
        for kind, array in (("images", split.images[:, 0]), ("labels", split.labels)):
            content = idx_bytes(array)
            put(folder / name.format(prefix, kind, array.ndim), gzip.compress(content) if packed else content)
    return folder


def write_npz(folder, data=GREY, images=lambda x: x, labels=lambda y: y, save=np.savez):
    folder.mkdir(parents=True, exist_ok=True)
    arrays = {}
    for name, split in (("train", data.train), ("test", data.test)):
        arrays |= {f"x_{name}": images(split.images), f"y_{name}": labels(split.labels)}
    save(folder / "data.npz", **arrays)
    return folder / "data.npz"


def csv_text(split, header=None, label_last=False, delimiter=",", cell=str, numbered=False):
    def row(first, label, pixels):
        return delimiter.join([first] * numbered + ([*pixels, label] if label_last else [label, *pixels]))

    pixels = split.images.reshape(len(split), -1).tolist()
    rows = [row(str(n), str(split.labels[n]), [cell(value) for value in pixels[n]]) for n in range(len(split))]
    top = [row("", header, [f"pixel{n}" for n in range(len(pixels[0]))])] if header else []
    return "\n".join(top + rows) + "\n"


def write_csv(folder, data=GREY, edit=lambda text: text, **options):
    for name, split in (("mnist_train.csv", data.train), ("mnist_test.csv", data.test)):
        put(folder / name, edit(csv_text(split, **options)).encode())
    return folder


def cifar_batches(data, hundred):
    if hundred:
        return {"train": data.train, "test": data.test}
    parts = zip(np.split(data.train.images, 5), np.split(data.train.labels, 5), strict=True)
    return {f"data_batch_{n}": Split(*part) for n, part in enumerate(parts, start=1)} | {"test_batch": data.test}


def write_cifar_binary(folder, data=COLOUR, hundred=False):
    for name, split in cifar_batches(data, hundred).items():
        columns = [split.labels // 5] * hundred + [split.labels, split.images.reshape(len(split), -1)]
        put(folder / f"{name}.bin", np.column_stack(columns).astype(np.uint8).tobytes())
    put(folder / ("fine_label_names.txt" if hundred else "batches.meta.txt"), "\n".join([*data.classes, "\n"]).encode())
    return folder


def python2_dumps(batch):
    """Python 2 wrote arrays with their bytes as str, under NumPy's old module name."""

    def text(value):
        return b"T" + struct.pack("<i", len(value)) + value

    def dump(value):
        if isinstance(value, int):
            return b"J" + struct.pack("<i", value)
        if isinstance(value, str):
            return text(value.encode())
        if isinstance(value, list):
            return b"](" + b"".join(map(dump, value)) + b"e"
        array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
        dtype = b"cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
        shape = b"".join(map(dump, value.shape)) + b"\x86"
        return array + b"(K\1" + shape + dtype + b"\x89" + text(value.tobytes()) + b"tb"

    return b"\x80\2}(" + b"".join(dump(key) + dump(value) for key, value in batch.items()) + b"u."


def write_cifar_python(folder, data=COLOUR, hundred=False, dumps=pickle.dumps, labels=np.ndarray.tolist):
    fine = "fine_" * hundred
    for name, split in cifar_batches(data, hundred).items():
        batch = {"data": split.images.reshape(len(split), -1), f"{fine}labels": labels(split.labels)}
        put(folder / name, dumps(batch | ({"coarse_labels": labels(split.labels // 5)} if hundred else {})))
    put(folder / ("meta" if hundred else "batches.meta"), dumps({f"{fine}label_names": data.classes}))
    return folder


def write_folders(folder, data=GREY, splits=("train", "test"), untidy=False):
    for name, split in zip(splits, (data.train, data.test), strict=False):
        for index, (pixels, label) in enumerate(zip(split.images, split.labels, strict=True)):
            image = Image.fromarray(pixels.transpose(1, 2, 0).squeeze())
            path = folder / name / data.classes[label] / f"{index:03}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            if untidy:
                image = image.convert((image.mode, "RGBA", "P" if image.mode == "L" else "RGB")[index % 3])
                path = path.with_suffix(".PNG")
            image.save(path)
        if untidy:
            for litter in (".DS_Store", "0/Thumbs.db", "0/._0.png", "__MACOSX/0/1.png", ".ipynb_checkpoints/1.png"):
                put(folder / name / litter, b"litter")
    return folder


def pack(folder, kind, wrapped=True):
    root, base = (folder.parent, folder.name) if wrapped else (folder, ".")
    archive = shutil.make_archive(folder.parent / "packed", kind, root, base)
    shutil.rmtree(folder)
    return folder.parent / archive
