"""Data that is easy to misread: it is read rightly, or a message says what to do."""

import struct
import unicodedata
import zipfile

import numpy as np
import pytest
from PIL import Image, features

from minidl.data import ImageData, Split, load, read_image
from tests.data import forms
from tests.data.forms import GREY, assert_same, put

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*has no test split", "ignore:.*EXIF")
HEIC = b"\0\0\0\x18ftypheic" + bytes(100)


def write_table(path, labels, rows):
    return put(
        path, "".join(f"{label},{','.join(map(str, row))}\n" for label, row in zip(labels, rows, strict=True)).encode()
    )


def write_images(root, names, suffix=".png", pixels=GREY.train.images[0, 0], **options):
    for number, name in enumerate(names):
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name / f"{number}{suffix}", **options)
    return root


@pytest.mark.parametrize("spell", [float, int])
def test_a_table_of_zeros_and_ones_is_black_and_white(spell, tmp_path):
    rows = (GREY.train.images.reshape(30, -1) > 127).astype(spell)
    assert np.unique(load(write_table(tmp_path / "t.csv", GREY.train.labels, rows)).train.images).tolist() == [0, 255]


@pytest.mark.parametrize("form", ["csv", "npz"])
def test_colours_that_run_pixel_by_pixel_are_noted(form, tmp_path):
    ramps = np.add.outer(np.arange(28), np.arange(28))[None, :, :, None] * np.random.default_rng(0).integers(
        5, size=(8, 1, 1, 3)
    )

    def write(images):
        np.savez(tmp_path / "t.npz", x=images.reshape(8, -1), y=[0, 1] * 4)
        write_table(tmp_path / "t.csv", [0, 1] * 4, images.reshape(8, -1))
        return tmp_path / f"t.{form}"

    assert load(write(ramps.transpose(0, 3, 1, 2))).train.images.shape[1:] == (3, 28, 28)
    with pytest.warns(UserWarning, match=r"pixel by pixel.*\(N, 28, 28, 3\)"):
        load(write(ramps))


def test_emnist_is_turned_upright(tmp_path):
    stored = ImageData(*(Split(s.images.swapaxes(2, 3), s.labels) for s in (GREY.train, GREY.test)), [])
    assert_same(load(forms.write_idx(tmp_path / "idx", stored, "emnist-digits-{}-{}-idx{}-ubyte")), GREY)
    for name, split in (("train", stored.train), ("test", stored.test)):
        write_table(tmp_path / f"csv/emnist-digits-{name}.csv", split.labels, split.images.reshape(-1, 784))
    assert_same(load(tmp_path / "csv"), GREY)


def test_qmnist_labels_are_the_first_of_eight_columns(tmp_path):
    for name, split in (("train", GREY.train), ("test", GREY.test)):
        put(tmp_path / f"qmnist-{name}-images-idx3-ubyte", forms.idx_bytes(split.images[:, 0]))
        table = np.column_stack([split.labels, np.full((len(split), 7), 279_260)]).astype(">i4")
        put(
            tmp_path / f"qmnist-{name}-labels-idx2-int",
            struct.pack(">4B2I", 0, 0, 12, 2, *table.shape) + table.tobytes(),
        )
    assert_same(load(tmp_path), GREY)


@pytest.mark.parametrize(
    ("usual", "slip"), [(["cat", "dog"] * 4, "CAT"), (["cat", "dog"] * 30, "cta"), ([*range(10)] * 3, 9999)]
)
def test_a_slip_in_the_labels_is_named(usual, slip, tmp_path):
    rows = np.full((len(usual) + 1, 4), 200)
    load(write_table(tmp_path / "t.csv", usual, rows[1:]))
    with pytest.warns(UserWarning, match=f"may be slips: '{slip}'"):
        load(write_table(tmp_path / "t.csv", [*usual, slip], rows))


def test_photos_that_cannot_be_read_are_counted(tmp_path):
    for name in ("a/1.HEIC", "b/2.heif", "c/3.heic"):
        put(tmp_path / name, HEIC)
    with pytest.raises(ValueError, match=r"3 image files.*as JPEG"):
        load(tmp_path)
    with pytest.warns(UserWarning, match=r"3 image files.*as JPEG"):
        assert load(write_images(tmp_path, "aabb")).classes == ["a", "b"]
    with pytest.raises(ValueError, match="as JPEG"):
        read_image(put(tmp_path / "photo.jpg", HEIC), (1, 2, 2))


@pytest.mark.skipif("avif" not in features.get_supported_modules(), reason="this Pillow has no AVIF")
@pytest.mark.parametrize("suffix", [".avif", ".jpg"])
def test_avif_is_read_under_any_name(suffix, tmp_path):
    write_images(tmp_path, "aabb", suffix, np.full((8, 8, 3), 90, np.uint8), format="AVIF")
    np.testing.assert_allclose(load(tmp_path).train.images, 90, atol=3)


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_photo_with_odd_tags_is_read(is_whole, tmp_path):
    tags = struct.pack("<HHHIHH", 2, 0x112, 3, 1, 6, 0) + struct.pack(
        "<HHI4sI", 0x11A, 2, 3, b"72", 0
    )  # resolution as text
    exif = b"Exif\0\0" + (b"II*\0\x08\0\0\0" + tags if is_whole else b"nonsense")
    write_images(tmp_path, "aabb", ".jpg", np.full((8, 16), 90, np.uint8), exif=exif, dpi=(72, 72))
    assert load(tmp_path).train.images.shape[2:] == ((16, 8) if is_whole else (8, 16))


def test_zip_names_without_the_mark_of_utf8(tmp_path):
    write_images(tmp_path / "set", ["XXX", "XXX", "b", "b"])
    archive = forms.pack(tmp_path / "set", "zip")
    archive.write_bytes(archive.read_bytes().replace(b"XXX/", "猫/".encode()))
    assert load(archive).classes == ["b", "猫"]


def test_a_zip_method_that_python_lacks_asks_for_unpacking(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("t.csv", "1,2,3,4,5")
        archive.filelist[0].compress_type = 9  # Deflate64
    with pytest.raises(ValueError, match="Unpack it yourself"):
        load(tmp_path / "set.zip")


def test_accents_match_however_they_are_stored(tmp_path):
    write_images(tmp_path / "train", [unicodedata.normalize("NFD", "café"), "tea"])
    write_images(tmp_path / "test", ["café", "tea"])
    assert load(tmp_path).classes == ["café", "tea"]


@pytest.mark.parametrize("peak", [255, 4095])
def test_fewer_bits_than_the_file_has_are_noted(peak, tmp_path):
    with pytest.warns(UserWarning, match="nearly black"):
        load(write_images(tmp_path, "aabb", pixels=np.full((4, 4), peak, np.uint16)))
