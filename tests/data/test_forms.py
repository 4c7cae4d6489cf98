"""Every form of one data set loads to the same arrays."""

import gzip
import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image

from minidl.data import Split, load
from tests.data import forms
from tests.data.forms import COLOUR, GREY, assert_same, pack, put
from tests.data.forms import write_cifar_binary as binary
from tests.data.forms import write_cifar_python as pickles
from tests.data.forms import write_csv as tables
from tests.data.forms import write_folders as folders
from tests.data.forms import write_idx as idx
from tests.data.forms import write_npz as npz

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*(nearly black|may be slips)")


def torchvision_root(root, data):
    idx(root / "MNIST/raw", data)
    idx(root / "MNIST/raw", data, "{}-{}-idx{}-ubyte.gz", packed=True)
    put(root / "MNIST/processed/training.pt", b"ignored")
    return root


def kaggle_idx(root, data):
    idx(root, data, "{0}-{1}-idx{2}-ubyte/{0}-{1}-idx{2}-ubyte")
    return idx(root, data, "{}-{}.idx{}-ubyte")


def beside_its_archive(root, data):
    pack(pickles(root / "cifar-10-batches-py", data), "gztar")
    return pickles(root / "cifar-10-batches-py", data).parent


def gzipped_tables(root, data):
    for path in list(tables(root, data).iterdir()):
        put(path.with_suffix(".csv.gz"), gzip.compress(path.read_bytes()))
        path.unlink()
    return root


def reversed_columns(text):
    return "\n".join(",".join(line.split(",")[::-1]) for line in text.splitlines())


def with_plots(root):
    for run in ("first", "second"):
        (root / "runs" / run).mkdir(parents=True)
        Image.new("RGB", (64, 48)).save(root / "runs" / run / "curves.png")
    return root


def padded_sheet(text):
    return "Digits, as scanned\n,,,\n" + text.replace("\n", ",,\n") + ",,,\n\n"


GREY_FORMS = {
    "IDX": idx,
    "IDX, gzipped": partial(idx, name="{}-{}-idx{}-ubyte.gz", packed=True),
    "IDX, gzipped without saying so": partial(idx, packed=True),
    "IDX, only said to be gzipped": partial(idx, name="{}-{}-idx{}-ubyte.gz"),
    "IDX, names with a dot": partial(idx, name="{}-{}.idx{}-ubyte"),
    "IDX, by one of its files": lambda root, data: idx(root, data) / "train-images-idx3-ubyte",
    "IDX, with a prefix": partial(idx, name="kmnist-digits-{}-{}-idx{}-ubyte"),
    "IDX, Kaggle": kaggle_idx,
    "IDX, Kaggle zip": lambda root, data: pack(kaggle_idx(root, data), "zip", wrapped=False),
    "IDX, gzipped in a tar": lambda root, data: pack(idx(root, data, packed=True), "tar"),
    "torchvision": torchvision_root,
    "Keras folder": lambda root, data: idx(root / "fashion-mnist", data, "{}-{}-idx{}-ubyte.gz", packed=True).parent,
    "Keras npz": partial(npz, images=lambda x: x[:, 0], labels=np.uint8),
}
COLOUR_FORMS = {
    "binary": binary,
    "binary, CIFAR-100": partial(binary, hundred=True),
    "binary, by one of its files": lambda root, data: binary(root, data) / "data_batch_1.bin",
    "binary, tar.gz": lambda root, data: pack(binary(root, data), "gztar"),
    "binary, the archive's folder": lambda root, data: pack(binary(root, data), "gztar").parent,
    "Python 2": partial(pickles, dumps=forms.python2_dumps),
    "Python 2, CIFAR-100": partial(pickles, dumps=forms.python2_dumps, hundred=True),
    **{f"Python, protocol {n}": partial(pickles, dumps=partial(pickle.dumps, protocol=n)) for n in (2, 3, 4, 5)},
    "Python, bytes keys": partial(pickles, dumps=lambda batch: pickle.dumps({k.encode(): batch[k] for k in batch})),
    "Python, labels in an array": partial(pickles, labels=np.asarray),
    "Python, labels as NumPy scalars": partial(pickles, labels=list),
    "Python, Keras": lambda root, data: pickles(root / "target/cifar-10-batches-py", data).parent.parent,
    "Python, torchvision": beside_its_archive,
}
SHARED_FORMS = {
    "npz, NCHW": npz,
    "npz, NHWC, labels (N, 1)": partial(npz, images=lambda x: x.transpose(0, 2, 3, 1), labels=lambda y: y[:, None]),
    "npz, flat fractions": partial(npz, images=lambda x: x.reshape(len(x), -1) / 255),
    "npz, Fortran order, compressed": partial(npz, images=np.asfortranarray, save=np.savez_compressed),
    "npz, zipped": lambda root, data: pack(npz(root, data).parent, "zip"),
    "CSV": tables,
    "CSV, header": partial(tables, header="label"),
    "CSV, label named last": partial(tables, header="Class", label_last=True),
    "CSV, pandas row numbers": partial(tables, header="label", numbered=True),
    "CSV, named columns in another order": partial(tables, header="label", edit=reversed_columns),
    "CSV, label last under any name": partial(tables, header="garment", label_last=True),
    "CSV, numbered columns": partial(tables, header="label", edit=lambda text: text.replace("pixel", "")),
    "CSV, beside plots": lambda root, data: tables(with_plots(root), data),
    "folders, beside a list": lambda root, data: folders(put(root / "labels.csv", b"file,label\n").parent, data),
    "CSV, tabs": partial(tables, delimiter="\t"),
    "CSV, BOM and CRLF": partial(tables, edit=lambda text: "\ufeff" + text.replace("\n", "\r\n")),
    "CSV, semicolons": partial(tables, header="label", delimiter=";", edit=lambda text: "sep=;\n" + text),
    "CSV, decimal commas": partial(tables, delimiter=";", cell=lambda value: f"{value / 255:.4f}".replace(".", ",")),
    "CSV, quoted": partial(tables, cell='"{}"'.format),
    "CSV, title and padding": partial(tables, header="label", edit=padded_sheet),
    "CSV, gzipped": gzipped_tables,
    "CSV, zipped": lambda root, data: pack(tables(root, data), "zip"),
    "folders": folders,
    "folders, train and val": partial(folders, splits=("Training", "val")),
    "folders, doubled": partial(folders, splits=("seg_train/seg_train", "seg_test/seg_test")),
    "folders, untidy": partial(folders, untidy=True),
    "folders, untidy zip": lambda root, data: pack(folders(root, data, untidy=True), "zip"),
    "folders, tar.xz": lambda root, data: pack(folders(root, data), "xztar", wrapped=False),
    "folders, tar.bz2": lambda root, data: pack(folders(root, data), "bztar"),
}
CASES = {
    **{f"grey: {name}": (write, GREY) for name, write in (GREY_FORMS | SHARED_FORMS).items()},
    **{f"colour: {name}": (write, COLOUR) for name, write in (COLOUR_FORMS | SHARED_FORMS).items()},
}


@pytest.mark.parametrize(("write", "data"), CASES.values(), ids=CASES)
def test_every_form_loads_to_the_same_arrays(write, data, tmp_path):
    found = load(write(tmp_path / "data", data))
    assert_same(found, data)
    assert found.classes == data.classes


@pytest.mark.filterwarnings("ignore:.*align:Warning")  # NumPy's remark on Python 2's spelling of a dtype
def test_the_python_2_pickles_above_are_ones_that_numpy_reads():
    array = COLOUR.test.images.reshape(10, -1)
    found = pickle.loads(forms.python2_dumps({"data": array}), encoding="latin1")
    np.testing.assert_array_equal(found["data"], array, strict=True)


def test_the_sample_is_balanced_and_starts_as_fashion_mnist_does():
    data = load()
    assert data.train.images.shape == (4000, 1, 28, 28) and data.test.images.shape == (1000, 1, 28, 28)
    assert set(np.bincount(data.train.labels)) == {400} and set(np.bincount(data.test.labels)) == {100}
    assert data.train.labels[:5].tolist() == [9, 0, 0, 3, 0] and data.test.labels[:5].tolist() == [9, 2, 1, 1, 6]
    assert data.classes[9] == "Ankle boot"
    assert data.train.images.mean() / 255 == pytest.approx(0.286, abs=0.005)


@pytest.mark.parametrize("write", [binary, pickles, folders, partial(pickles, hundred=True)])
def test_class_names_are_kept_even_when_one_is_called_train(write, tmp_path):
    data = replace(COLOUR, classes=["Zebra", "ant", "bee", "cat", "dog", "eel", "fox", "test", "train", "val"])
    assert load(write(tmp_path, data)).classes == data.classes


def test_class_folders_called_train_and_test_are_not_taken_for_splits(tmp_path):
    data = replace(GREY, classes=[*"abcdefgh", "test", "train"])
    with pytest.warns(UserWarning, match="no test split"):
        assert load(folders(tmp_path, data, splits=["."])).classes == data.classes


def test_a_test_split_may_lack_a_class(tmp_path):
    data = replace(GREY, test=Split(GREY.test.images[4:5], GREY.test.labels[4:5]))
    assert_same(load(folders(tmp_path, data)), data)


def test_fashion_mnist_is_known_by_its_folder(tmp_path):
    assert load(idx(tmp_path / "FashionMNIST/raw")).classes[1] == "Trouser"


def test_without_a_test_split_a_fixed_tenth_of_each_class_is_held_out(tmp_path):
    labels = np.repeat([0, 1, 2], [30, 20, 1])
    np.savez(tmp_path / "all.npz", x=np.arange(51, dtype=np.uint8).repeat(4).reshape(51, 2, 2), y=labels)
    with pytest.warns(UserWarning, match="no test split, so 5 of its 51 images") as caught:
        data = load(tmp_path / "all.npz")
    assert caught[0].filename == __file__
    kept, held = data.train.images[:, 0, 0, 0], data.test.images[:, 0, 0, 0]
    assert sorted([*kept, *held]) == list(range(51))
    assert data.test.labels.tolist() == [0, 0, 0, 1, 1] and np.array_equal(data.train.labels, labels[kept])
    assert held.tolist() == [10, 11, 29, 32, 45]  # stored runs rely on this choice staying the same


def test_kaggles_unlabelled_test_table_gives_way_to_a_held_out_split(tmp_path):
    put(tmp_path / "train.csv", forms.csv_text(GREY.train, header="label").encode())
    rows = forms.csv_text(GREY.test, header="label").splitlines()
    put(tmp_path / "test.csv", "\n".join(row.partition(",")[2] for row in rows).encode())
    put(tmp_path / "sample_submission.csv", b"ImageId,Label\n1,0\n")
    with pytest.warns(UserWarning, match="no test split"), pytest.warns(UserWarning, match="test.csv has no label"):
        data = load(tmp_path)
    assert (len(data.train), len(data.test)) == (20, 10)
    with pytest.raises(ValueError, match="784 pixel columns and no label column"):
        load(tmp_path / "test.csv")


def test_an_unnamed_label_in_the_last_column_is_found_and_announced(tmp_path):
    sample = load()
    data = replace(sample, train=Split(sample.train.images[:300], sample.train.labels[:300]), test=GREY.test)
    assert_same(load(tables(tmp_path, data)), data)
    with pytest.warns(UserWarning, match="took the last column for the label"):
        assert_same(load(tables(tmp_path, data, label_last=True)), data)


def test_a_column_of_notes_is_left_out_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="neither label nor pixel: note"):
        assert_same(load(tables(tmp_path, header="label", edit=lambda text: text.replace("\n", ",note\n"))), GREY)


def test_labels_in_a_table_may_be_names(tmp_path):
    put(tmp_path / "train.csv", 'zèbre,1,2,3,4\n"cat, wild",5,6,7,8\n'.encode())
    put(tmp_path / "test.csv", "zèbre,9,9,9,9\n".encode())
    data = load(tmp_path)
    assert (data.classes, data.train.labels.tolist(), data.test.labels.tolist()) == (
        ["cat, wild", "zèbre"],
        [1, 0],
        [1],
    )


def test_a_first_row_is_not_a_header_just_because_its_label_is_y(tmp_path):
    for name in ("train.csv", "test.csv"):
        put(tmp_path / name, b"y,0,9,9,0\nx,9,0,0,9\n")
    assert load(tmp_path).train.labels.tolist() == [1, 0]


def test_images_of_other_sizes_are_resized_with_a_warning_or_as_asked(tmp_path):
    Image.new("L", (50, 70), 77).save(folders(tmp_path) / "test/9/009.png")
    with pytest.warns(UserWarning, match="1 were resized to the commonest, 28 high and 28 wide"):
        assert (load(tmp_path).test.images[-1] == 77).all()
    assert load(tmp_path, size=(8, 12)).train.images.shape == (30, 1, 8, 12)


def test_size_gives_the_same_pixels_in_every_form(tmp_path):
    assert_same(load(npz(tmp_path / "a", COLOUR), size=9), load(folders(tmp_path / "b", COLOUR), size=9))


def test_a_third_split_is_left_out_with_a_warning(tmp_path):
    folders(tmp_path, splits=("train", "val"))
    with pytest.warns(UserWarning, match="Left out 10 image files"):
        assert_same(load(folders(tmp_path)), GREY)


def test_links_are_followed_but_not_in_circles(tmp_path):
    folders(tmp_path / "store")
    (tmp_path / "data").mkdir()
    for name in ("train", "test"):
        (tmp_path / "data" / name).symlink_to(tmp_path / "store" / name)
    (tmp_path / "store/train/up").symlink_to(tmp_path / "data")
    assert_same(load(tmp_path / "data"), GREY)
