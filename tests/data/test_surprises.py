"""Data that is easy to misread: it is read rightly, or a message says what to do."""

import struct
import unicodedata
import zipfile
from functools import partial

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
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["by plane", "by pixel"])
def test_flat_colours_give_the_right_pictures_in_either_order(axes, form, tmp_path):
    data = forms.tinted_clothes()
    stored = ImageData(*(Split(s.images.transpose(axes), s.labels) for s in (data.train, data.test)), [])
    write = forms.write_csv if form == "csv" else partial(forms.write_npz, images=lambda x: x.reshape(len(x), -1))
    assert_same(load(write(tmp_path, stored)), data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("names", [["café", "zèbre"], ["œuf", "€"]])
def test_a_table_is_read_as_excel_saves_it(names, encoding, tmp_path):
    for name in ("train.csv", "test.csv"):
        put(tmp_path / name, f"{names[0]};0;99;0;0\r\n{names[1]};0;0;0;200\r\n".encode(encoding))
    data = load(tmp_path)
    assert data.classes == names and data.test.images.ravel().tolist() == [0, 99, 0, 0, 0, 0, 0, 200]


def test_kuzushijis_four_files_are_one_set(tmp_path):
    def write(prefix):
        for name, split in (("train", GREY.train), ("test", GREY.test)):
            np.savez_compressed(tmp_path / f"{prefix}-{name}-imgs.npz", split.images[:, 0])
            np.savez_compressed(tmp_path / f"{prefix}-{name}-labels.npz", split.labels.astype(np.uint8))

    write("k49")
    put(tmp_path / "k49_classmap.csv", "index,codepoint,char\n0,U+3042,あ\n".encode())
    assert_same(load(tmp_path), GREY)
    write("kmnist")
    assert_same(load(tmp_path / "k49-test-imgs.npz"), GREY)
    with pytest.raises(ValueError, match=r"several data sets.*k49-\*.*kmnist-\*"):
        load(tmp_path)
    (tmp_path / "k49-test-labels.npz").unlink()
    with pytest.raises(ValueError, match="both test_images and test_labels"):
        load(tmp_path / "k49-train-imgs.npz")


def test_copies_stay_on_one_side_of_a_held_out_split(tmp_path):
    pictures = np.random.default_rng(0).integers(256, size=(100, 4, 4), dtype=np.uint8)
    np.savez(tmp_path / "twice.npz", x=np.tile(pictures, (2, 1, 1)), y=np.arange(200) % 2)
    data = load(tmp_path / "twice.npz")
    assert (len(data.train), np.bincount(data.test.labels).tolist()) == (180, [10, 10])
    assert not set(map(bytes, data.train.images)) & set(map(bytes, data.test.images))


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


def test_a_set_that_is_nearly_black_is_noted(tmp_path):
    with pytest.warns(UserWarning, match="nearly black"):
        load(write_images(tmp_path, "aabb", pixels=np.full((4, 4), 15, np.uint8)))
