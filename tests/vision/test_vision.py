"""minidl.vision, against values worked out here and against torchvision."""

import io

import numpy as np
import pytest
from PIL import Image

import minidl
from minidl.vision import datasets, utils
from minidl.vision import transforms as T
from tests.data import forms
from tests.data.forms import COLOUR, GREY, put

PIXELS = np.random.default_rng(0).integers(256, size=(13, 18, 3), dtype=np.uint8)
IMAGE = Image.fromarray(PIXELS)


def plain(image):
    return image.numpy() if hasattr(image, "numpy") else np.asarray(image)


FOLDERS = {
    "MNIST": ("MNIST", lambda root: forms.write_idx(root / "MNIST/raw")),
    "gzipped": (
        "FashionMNIST",
        lambda root: forms.write_idx(root / "FashionMNIST/raw", GREY, "{}-{}-idx{}-ubyte.gz", True),
    ),
    "CIFAR10": ("CIFAR10", lambda root: forms.write_cifar_python(root / "cifar-10-batches-py")),
    "CIFAR100": ("CIFAR100", lambda root: forms.write_cifar_python(root / "cifar-100-python", hundred=True)),
    "archive": (
        "CIFAR10",
        lambda root: forms.pack(forms.write_cifar_python(root / "x"), "gztar").rename(root / "cifar-10-python.tar.gz"),
    ),
}


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr("minidl.data.downloads._download", lambda *_: pytest.fail("a download was tried"))


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize(("name", "write"), FOLDERS.values(), ids=FOLDERS)
def test_files_in_torchvisions_folders_are_read_without_a_download(name, write, train, tmp_path):
    write(tmp_path)
    dataset = getattr(datasets, name)(tmp_path, train, T.PILToTensor(), lambda label: -label, download=True)
    split = getattr(COLOUR if "CIFAR" in name else GREY, "train" if train else "test")
    images, labels = next(iter(minidl.data.DataLoader(dataset, 100)))
    assert np.array_equal(images, split.images) and np.array_equal(-labels, split.labels) and len(dataset.classes) == 10


@pytest.mark.parametrize("name", ["MNIST", "CIFAR100"])
def test_attributes_are_torchvisions_and_can_be_replaced(name, tmp_path, torchvision, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    FOLDERS[name][1](tmp_path)
    seen = []
    for module in (datasets, torchvision.datasets):
        dataset = getattr(module, name)(tmp_path)
        dataset.data, dataset.targets = dataset.data[5:], dataset.targets[5:]
        kinds = type(dataset.data).__name__, type(dataset.targets).__name__
        seen.append((kinds, tuple(dataset.data.shape), dataset.class_to_idx, len(dataset), dataset[2]))
    assert seen[0] == seen[1]


def test_missing_files_are_named(tmp_path):
    forms.write_idx(tmp_path / "MNIST/raw").joinpath("t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(RuntimeError, match=r"raw.*download=True.*t10k-labels"):
        datasets.MNIST(tmp_path, train=False)


def test_an_image_folder_skips_litter_and_names_what_is_wrong(tmp_path):
    root = forms.write_folders(tmp_path, COLOUR, untidy=True) / "train"
    folder = datasets.ImageFolder(root, T.PILToTensor())
    assert folder.classes == COLOUR.classes and folder.targets == COLOUR.train.labels.tolist()
    assert np.array_equal([plain(image) for image, _ in folder], COLOUR.train.images)
    put(root / "9/deeper/cut.png", b"\x89PNG")
    with pytest.raises(ValueError, match=r"cut\.png is damaged"):
        datasets.ImageFolder(root)[-1]
    (root / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match="empty holds no images"):
        datasets.ImageFolder(root)
    with pytest.raises(FileNotFoundError, match="no class folders"):
        datasets.ImageFolder(root / "1")


def test_fake_data_repeats():
    fake = datasets.FakeData(3, (1, 4, 5), transform=T.ToTensor())
    assert fake[1][0].shape == (1, 4, 5) and fake[1][0].equal(list(fake)[1][0]) and not fake[1][0].equal(fake[2][0])


def test_all_ways_to_a_normalized_tensor_follow_the_formula():
    mean, std = (0.1, 0.2, 0.3), (0.5, 1, 2)
    expected = ((PIXELS / 255 - mean) / std).transpose(2, 0, 1).astype(np.float32)
    for steps in (
        [T.ToTensor()],
        [T.v2.ToImage(), T.v2.ToDtype(minidl.float32, scale=True)],
        [T.PILToTensor(), T.ConvertImageDtype(minidl.float)],
    ):
        result = T.Compose([*steps, T.Normalize(mean, std)])(IMAGE)
        np.testing.assert_allclose(result.numpy(), expected, atol=1e-6, strict=True)


def test_normalizing_a_batch_stays_on_the_tape_and_the_device(device):
    x = minidl.ones(2, 2, 1, 1, device=device, requires_grad=True)
    T.Normalize([0, 1], [2, 4])(x).sum().backward()
    assert x.grad.flatten().tolist() == [0.5, 0.25] * 2


# Ranges of one value leave nothing to chance. The number is how many levels a tensor's result may be off.
TRANSFORMS = {
    "shrink": (lambda T: T.Resize(7), 1),
    "shrink unsmoothed": (lambda T: T.Resize(7, antialias=False), 1),
    "grow": (lambda T: T.Resize((20, 30), T.InterpolationMode.BICUBIC), None),
    "Pillow's number": (lambda T: T.Resize([9], Image.NEAREST), 0),
    "crop": (lambda T: T.CenterCrop((6, 11)), 0),
    "crop past the edge": (lambda T: T.CenterCrop((16, 23)), 0),
    "pad": (lambda T: T.Pad((1, 2, 3, 4), fill=7), 0),
    "pad in colour": (lambda T: T.Pad(2, fill=(1, 2, 3)), None),
    "reflect": (lambda T: T.Pad((2, 3), padding_mode="reflect"), 0),
    "edge": (lambda T: T.RandomCrop((15, 20), 1, padding_mode="edge"), 0),
    "flips": (lambda T: T.RandomApply([T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)], 1), 0),
    "no window fits": (lambda T: T.RandomResizedCrop(8, (2, 2), (1, 1)), 1),
    "rotate": (lambda T: T.RandomRotation((25, 25), expand=True, fill=9), None),
    "affine": (lambda T: T.RandomAffine((25, 25), None, (1.25, 1.25), (10, 10, -20, -20), fill=9), 0),
    "grey": (lambda T: T.Grayscale(3), 0),
    "brightness": (lambda T: T.ColorJitter(brightness=(1.25, 1.25)), 0),
    "contrast": (lambda T: T.ColorJitter(contrast=(0.5, 0.5)), 0),
    "saturation": (lambda T: T.ColorJitter(saturation=(1.5, 1.5)), 0),
    "hue": (lambda T: T.ColorJitter(hue=(-0.25, -0.25)), 1),
    "there and back": (lambda T: T.Compose([T.ToTensor(), T.Normalize(0, 2), T.ToPILImage()]), None),
}


@pytest.mark.parametrize(("make", "levels"), TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_gives_torchvisions_pixels(make, levels, torchvision):
    np.testing.assert_array_equal(*(plain(make(each)(IMAGE)) for each in (T, torchvision.transforms)), strict=True)
    if levels is not None:
        ours, theirs = (plain(make(each)(each.PILToTensor()(IMAGE))) for each in (T, torchvision.transforms))
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours.astype(int), theirs.astype(int), rtol=0, atol=levels)


@pytest.mark.parametrize("name", ["grey", "brightness", "contrast", "saturation", "hue", "shrink unsmoothed"])
@pytest.mark.parametrize("shape", [(3, 9, 8), (1, 9, 8), (2, 3, 9, 8)])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_colours_of_tensors_and_batches_are_torchvisions(name, shape, dtype, torchvision):
    levels = np.random.default_rng(0).choice([0, 40, 101, 255], shape)  # few, so that channels tie
    values, make = (levels if dtype == np.uint8 else levels / 255).astype(dtype), TRANSFORMS[name][0]
    ours, theirs = make(T)(minidl.tensor(values)), make(torchvision.transforms.v2)(torchvision.torch.tensor(values))
    assert plain(ours).dtype == dtype and ours.shape == theirs.shape
    np.testing.assert_allclose(plain(ours).astype(float), theirs, rtol=0, atol=1 if dtype == np.uint8 else 1e-5)


@pytest.mark.parametrize("padding_mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize("mode", ["P", "1", "CMYK", "F"])
def test_a_padded_image_keeps_its_mode_and_palette(mode, padding_mode):
    image = IMAGE.convert(mode)
    padded = T.Pad((1, 2), padding_mode=padding_mode)(image)
    assert (padded.mode, padded.getpalette()) == (mode, image.getpalette())
    widths = [(2, 2), (1, 1), (0, 0)][: plain(image).ndim]
    np.testing.assert_array_equal(plain(padded), np.pad(plain(image), widths, padding_mode))


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64])
def test_resized_integers_are_rounded(dtype, torchvision):
    values = PIXELS.transpose(2, 0, 1).astype(dtype) - 99
    theirs = torchvision.transforms.Resize((7, 11))(torchvision.torch.tensor(values))
    np.testing.assert_array_equal(plain(T.Resize((7, 11))(minidl.tensor(values))), plain(theirs), strict=True)


RANDOM = {
    "crop": lambda T: T.RandomCrop(16, 1, pad_if_needed=True),
    "flip": lambda T: T.RandomHorizontalFlip(0.3),
    "window": lambda T: T.RandomResizedCrop(8, (0.1, 0.6), (0.5, 1)),
    "rotate": lambda T: T.RandomRotation(60),
    "affine": lambda T: T.RandomAffine(10, (0.4, 0.1), (0.5, 1), 20),
    "jitter": lambda T: T.ColorJitter(0.5, 0.5, 0.5, 0.1),
    "erase": lambda T: T.Compose([T.ToTensor(), T.RandomErasing(0.7, ratio=(1, 3), value=1), T.ToPILImage()]),
}


@pytest.mark.parametrize("make", RANDOM.values(), ids=RANDOM)
def test_random_transforms_have_torchvisions_mean_and_spread(make, torchvision):
    ramps = Image.fromarray(np.moveaxis([*np.mgrid[:13, :18] * 12, np.full((13, 18), 99)], 0, -1).astype(np.uint8))
    minidl.manual_seed(0), torchvision.torch.manual_seed(0)
    ours, theirs = (np.array([plain(f(ramps)) for _ in range(500)]) for f in (make(T), make(torchvision.transforms)))
    error = theirs.std(0).mean() * (2 / 500) ** 0.5  # of a difference between two means
    assert np.abs(ours.mean(0) - theirs.mean(0)).mean() < 3 * error
    assert ours.std(0).mean() == pytest.approx(theirs.std(0).mean(), rel=0.1)


def test_a_random_crop_reaches_every_place_and_follows_the_seed():
    def corners():
        minidl.manual_seed(1)
        return [T.RandomCrop(2)(minidl.arange(12).view(1, 3, 4))[0, 0, 0].item() for _ in range(60)]

    assert corners() == corners() and set(corners()) == {0, 1, 2, 4, 5, 6}


@pytest.mark.parametrize("shape", [(5, 1, 3, 4), (2, 3, 3, 4), (1, 3, 4), (3, 4)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nrow": 2, "padding": 1, "pad_value": 0.5, "normalize": True},
        {"normalize": True, "scale_each": True},
        {"normalize": True, "value_range": (-1, 1)},
    ],
)
def test_grids_and_their_files_are_torchvisions(shape, options, torchvision):
    values, results = np.random.default_rng(0).normal(size=shape).astype(np.float32), []
    for module, x in (
        (utils, minidl.tensor(values, requires_grad=True)),
        (torchvision.utils, torchvision.torch.tensor(values)),
    ):
        module.save_image(x, file := io.BytesIO(), "png", **options)
        results.append((plain(module.make_grid(x, **options)), plain(Image.open(file))))
    np.testing.assert_allclose(results[0][0], results[1][0], atol=1e-6, strict=True)
    np.testing.assert_array_equal(results[0][1], results[1][1])


def test_a_saved_grid_has_its_images_in_rows(tmp_path):
    utils.save_image(minidl.tensor([0.2, 1, 7]).view(3, 1, 1, 1), tmp_path / "grid.png", nrow=2, padding=0)
    assert plain(Image.open(tmp_path / "grid.png"))[..., 1].tolist() == [[51, 255], [255, 0]]


MISTAKES = {
    "after ToTensor": lambda: T.Normalize(0, 1)(IMAGE),
    "image's 1 channels": lambda: T.Normalize([0.5] * 3, [0.5] * 3)(minidl.ones(1, 2, 2)),
    "other than 0": lambda: T.Normalize(0, 0)(minidl.ones(1, 2, 2)),
    "there twice": lambda: T.ToTensor()(minidl.ones(1, 2, 2)),
    "Start with ToPILImage": lambda: T.Resize(2)(PIXELS),
    "pad_if_needed": lambda: T.RandomCrop(14)(IMAGE),
    "1 or 3 channels": lambda: T.Grayscale()(minidl.ones(4, 2, 2)),
    "antialias": lambda: T.Resize(4, T.InterpolationMode.BICUBIC, antialias=False)(minidl.ones(3, 2, 2)),
    "probability": lambda: T.RandomHorizontalFlip(50),
    "degrees must be": lambda: T.RandomRotation(-5),
    "cannot carry this tensor's gradient": lambda: T.Resize(4)(minidl.ones(1, 2, 2, requires_grad=True)),
}


@pytest.mark.parametrize(("message", "mistake"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_explained(message, mistake):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        mistake()


def test_pytorchs_recipe_for_seeding_workers_repeats_a_run_but_not_an_epoch(torch):
    def seed_worker(worker):
        assert torch.utils.data.get_worker_info().seed == torch.initial_seed()
        np.random.seed(torch.initial_seed() % 2**32)

    def two_epochs():
        torch.manual_seed(3)
        noise = datasets.FakeData(2, (1, 2, 2), transform=lambda _: np.random.rand())
        loader = torch.utils.data.DataLoader(noise, num_workers=2, worker_init_fn=seed_worker)
        return [draw.item() for _ in range(2) for draw, _ in loader]

    assert two_epochs() == two_epochs() and len(set(two_epochs())) == 4
    assert torch.initial_seed() == 3 and torch.utils.data.get_worker_info() is None
