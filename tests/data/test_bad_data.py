"""Damaged, absurd and ambiguous data gets a message that names the file and the cause."""

import gzip
import io
import os
import pickle
import struct
import tarfile
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest

from minidl.data import files, load
from tests.data import forms
from tests.data.forms import GREY, idx_bytes, pack, put

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
WRITERS = {
    IMAGES: forms.write_idx,
    LABELS: forms.write_idx,
    "data.npz": forms.write_npz,
    "data_batch_2.bin": forms.write_cifar_binary,
    "data_batch_2": forms.write_cifar_python,
    "mnist_train.csv": forms.write_csv,
    "train/3/010.png": forms.write_folders,
    "packed.zip": lambda root: pack(forms.write_idx(root / "data"), "zip"),
    "packed.tar": lambda root: pack(forms.write_folders(root / "data"), "tar"),
    "packed.tar.gz": lambda root: pack(forms.write_idx(root / "data"), "gztar"),
    "packed.tar.xz": lambda root: pack(forms.write_idx(root / "data"), "xztar"),
}
DAMAGE = {
    "empty": lambda content: b"",
    "cut off": lambda content: content[: len(content) * 5 // 8 + 1],
    "cut off early": lambda content: content[:6],
    "gzipped and cut off": lambda content: gzip.compress(content)[:-20],
    "an error page": lambda content: b"<!DOCTYPE html><title>403 Forbidden</title>",
    "noise": lambda content: np.random.default_rng(0).bytes(500),
}


def refusal(path):
    with pytest.raises((ValueError, OSError)) as caught:
        load(path)
    return str(caught.value).replace(str(path.parent), "")  # pytest puts the test's name into the path


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_file_is_named(name, damage, tmp_path):
    WRITERS[name](tmp_path)
    put(tmp_path / name, damage((tmp_path / name).read_bytes()))
    assert name in refusal(tmp_path)


def test_a_tar_that_is_cut_between_two_members_is_refused(tmp_path):
    path = pack(forms.write_folders(tmp_path / "data"), "tar")
    with tarfile.open(path) as archive:
        last = archive.getmembers()[-1]
    assert "cut off" in refusal(put(path, path.read_bytes()[: last.offset]))


def test_a_flipped_bit_in_a_compressed_tar_is_noticed(tmp_path):
    path = pack(forms.write_idx(tmp_path / "data"), "tar")
    content = bytearray(gzip.compress(path.read_bytes(), compresslevel=0))
    content[len(content) // 2] ^= 1
    assert "CRC" in refusal(put(tmp_path / "flipped.tgz", content))


def zipped(members, claimed_size=None):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
            archive.filelist[-1].file_size = claimed_size or len(content)
    return stream.getvalue()


def npy_header(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "|u1", "fortran_order": False, "shape": shape})
    return stream.getvalue()


def tar_header(size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(IMAGES)
    member.size, member.type = size, kind
    return gzip.compress(member.tobuf())


def png_header(side):
    chunks = (b"IHDR" + struct.pack(">2I5B", side, side, 8, 0, 0, 0, 0), b"IDAT")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


ABSURD = {
    "IDX, past the limit": (IMAGES, b"\0\0\x08\x03" + b"\xff" * 12, "too large"),
    "IDX, below the limit": (IMAGES, struct.pack(">4I", 2051, 4_000_000, 28, 28), "cut off"),
    "gzip bomb": (IMAGES, gzip.compress(bytes(2**22)) * 250, "too large when unpacked"),
    "npz": ("data.npz", zipped({"x.npy": npy_header((10**6, 50, 50)), "y.npy": npy_header((0,))}), "claims shape"),
    "zip": ("packed.zip", zipped({IMAGES: b"x"}, claimed_size=2**31), "too large when unpacked"),
    "tar": ("packed.tar.gz", tar_header(2**40), "too large"),
    "tar, a long name": ("packed.tar.gz", tar_header(2**31, tarfile.GNUTYPE_LONGNAME), "too large when unpacked"),
    "pickle, a length": ("data_batch_2", b"\x80\x04\x8e" + struct.pack("<Q", 2**31), "cut off"),
    "pickle, a memo index": ("data_batch_2", b"\x80\x02}r" + struct.pack("<I", 2**27) + b".", "claims to hold"),
    "PNG": ("train/3/010.png", png_header(100_000), "too large"),
}


@pytest.mark.parametrize(("name", "content", "message"), ABSURD.values(), ids=ABSURD)
def test_an_absurd_size_is_refused_before_it_is_allocated(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_PACKING_RATIO", 2)
    monkeypatch.setattr(files, "ALWAYS_UNPACKED_BYTES", 2**20)
    WRITERS[name](tmp_path)
    put(tmp_path / name, content)
    tracemalloc.start()
    try:
        text = refusal(tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert name in text and message in text
    assert peak < 2**25


def test_a_pickles_code_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    put(forms.write_cifar_python(tmp_path) / "test_batch", pickle.dumps({"data": Trap()}))
    assert "mkdir, which was refused" in refusal(tmp_path)
    np.savez(tmp_path / "objects.npz", x=np.array([Trap()]), y=[0])
    assert "pickled objects" in refusal(tmp_path / "objects.npz")
    assert not (tmp_path / "ran").exists()


def test_an_archive_writes_nothing(tmp_path):
    path = put(tmp_path / "inner/data.zip", zipped({"../escaped.csv": b"0,1,2,3,4\n"}))
    assert "holds no data" in refusal(path)
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


BAD_ARRAYS = {
    "a negative label": ({"y": [0, -1]}, "image 1 has the label -1"),
    "a fractional label": ({"y": [0.5, 1]}, "label 0.5"),
    "a huge label": ({"y": [0, 10**12]}, "from 0 to 99999"),
    "one-hot labels": ({"y": np.eye(2)}, "argmax"),
    "too many labels": ({"y": [0, 1, 2]}, "2 images but 3 labels"),
    "normalized pixels": ({"x": np.full((2, 5, 5), -0.4)}, "before any normalization"),
    "pixels past 255": ({"x": np.full((2, 5, 5), 256)}, "from 256 to 256"),
    "NaN pixels": ({"x": np.full((2, 5, 5), np.nan)}, "nan"),
    "no images": ({"x": np.zeros((0, 5, 5))}, "no images"),
    "not images": ({"x": np.zeros((2, 7))}, "shape (2, 7)"),
    "half a test split": ({"x_test": np.zeros((2, 5, 5))}, "both x_test and y_test"),
    "splits of two sizes": ({"x_test": np.zeros((1, 6, 6)), "y_test": [0]}, "test images (1, 6, 6)"),
    "nothing to hold out": ({}, "no class has a second image"),
    "only copies to hold out": ({"x": np.eye(4)[[0, 0, 1, 1]], "y": [0, 0, 1, 1]}, "copies aside"),
}


@pytest.mark.parametrize(("arrays", "message"), BAD_ARRAYS.values(), ids=BAD_ARRAYS)
def test_bad_arrays_are_explained(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **{"x": np.zeros((2, 5, 5)), "y": [0, 1]} | arrays)
    assert message in refusal(tmp_path / "data.npz")


BAD_ROWS = {
    "1,2,3,4": "line 3: 4 columns, not 5",
    "1,2,3,4,5,6": "line 3: 6 columns, not 5",
    "1,2,,4,5": "line 3, column 3: '' is not a number",
    "1,2,#N/A,4,5": "line 3, column 3: '#N/A' is not a number",
    "1,2,nan,4,5": "line 3, column 3 is nan",
    "1,2,256,4,5": "line 3, column 3 is 256",
    "1,2,3.5,4,5": "line 3, column 3 is 3.5",
    "-1,2,3,4,5": "line 3: the label '-1'",
    ",2,3,4,5": "line 3: the label ''",
    "Total,2,3,4,5": "line 3: the label 'Total'",
}


@pytest.mark.parametrize(("row", "message"), BAD_ROWS.items())
def test_a_bad_row_is_found_by_its_line(row, message, tmp_path):
    assert message in refusal(put(tmp_path / "data.csv", f"0,9,9,9,9\n\n{row}\n1,8,8,8,8\n".encode()))


def test_a_table_in_an_unknown_encoding_is_refused_with_the_remedy(tmp_path):
    assert "CSV UTF-8" in refusal(put(tmp_path / "data.csv", "＝,1,2,3,4\n".encode("shift_jis")))


@pytest.mark.parametrize("name", [LABELS, "t10k-images-idx3-ubyte", "data_batch_2.bin"])
def test_a_missing_file_is_named(name, tmp_path):
    (WRITERS.get(name, forms.write_idx)(tmp_path) / name).unlink()
    assert name.removesuffix(".bin") in refusal(tmp_path)


def test_swapped_idx_files_are_noticed(tmp_path):
    put(forms.write_idx(tmp_path) / IMAGES, idx_bytes(GREY.train.labels))
    assert "swapped" in refusal(tmp_path)


def test_a_path_without_data_says_what_would_do(tmp_path):
    assert "The names are sample, mnist" in refusal(tmp_path / "absent")
    assert "It looked for IDX files" in refusal(tmp_path)
    assert "not a kind of data" in refusal(put(tmp_path / "model.pt", b"x"))
    assert "CLASS/image.png" in refusal(forms.write_folders(tmp_path) / "train/0")


def test_two_data_sets_in_one_folder_are_both_offered(tmp_path):
    forms.write_idx(tmp_path / "MNIST/raw")
    forms.write_cifar_python(tmp_path / "cifar-10-batches-py")
    text = refusal(tmp_path)
    assert "MNIST/raw" in text and "cifar-10-batches-py" in text


def test_a_class_only_in_the_test_split_is_refused(tmp_path):
    (forms.write_folders(tmp_path) / "test/3").rename(tmp_path / "test/three")
    assert "test/three is not a class" in refusal(tmp_path)


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 20)
    assert "more than 20 files" in refusal(forms.write_folders(tmp_path / "data"))
    assert "more than 20 files" in refusal(pack(tmp_path / "data", "gztar"))


@pytest.mark.parametrize("size", [0, (3, -1), 2.5, (1, 2, 3), "32", 100_000])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match=r"size must be|too large"):
        load("sample", size=size)
