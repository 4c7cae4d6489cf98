import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from minidl.training import plots
from tests.training.jobs import stripes

NAMES = ["$\\nonsense$", "<b>", "a_b^c"]  # sorted, as folders are


def write_folders(root, names=NAMES):
    data = stripes()
    for part, split in (("train", data.train), ("test", data.test)):
        for number, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
            if names[label]:
                (root / part / names[label]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image[0]).save(root / part / names[label] / f"{number}.png")


@pytest.fixture
def trained(cli, no_curves):
    write_folders(Path("images"))
    cli("train", "--data", "images", "--model", "mlp", "--batch-size", 8, "--out", "run")


def table(printed):
    return [line.split() for line in printed.splitlines()[1:-1]]


def test_eval_counts_by_class_and_draws_names_as_typed(cli, trained, monkeypatch):
    shutil.move(f"images/test/{NAMES[0]}/0.png", f"images/test/{NAMES[1]}")
    monkeypatch.chdir("run")
    expected = [[NAMES[0], "3", "100.00%"], [NAMES[1], "5", "80.00%"], [NAMES[2], "4", "100.00%"]]
    assert table(cli("eval", ".")) == [*expected, ["all", "12", "91.67%"]]
    assert all(Image.open(name).width > 300 for name in ("confusion.png", "mistakes.png"))


def test_eval_matches_other_datas_classes_by_name(cli, trained):
    write_folders(Path("fewer"), [None, *NAMES[1:]])
    assert table(cli("eval", "run", "--data", "fewer"))[-1] == ["all", "8", "100.00%"]
    write_folders(Path("foreign"), ["cat", "dog", "eel"])
    assert "'cat', which the model was not trained on" in cli("eval", "run", "--data", "foreign", status=1)


def test_thousands_of_classes_give_a_picture_of_ordinary_size(tmp_path):
    labels = np.arange(50_000)
    plots.plot_confusion(labels, labels[::-1], list(map(str, labels)), tmp_path / "confusion.png")
    assert Image.open(tmp_path / "confusion.png").width < 2000


def test_predict_takes_any_size_and_mode_and_needs_no_data(cli, trained):
    shutil.rmtree("images")
    image = stripes().test.images[1, 0]
    Image.fromarray(image).resize((300, 200), Image.NEAREST).convert("RGB").save("photo.jpg")
    Image.fromarray(255 - image).save("ink.png")
    assert cli("predict", "run/checkpoint.safetensors", "photo.jpg").startswith("photo.jpg: <b> (")
    assert "Try --invert" in cli("predict", "run", "ink.png")
    printed = cli("predict", "run", "ink.png", "--invert", "--top", 3)
    assert printed.startswith("ink.png: <b> (")
    assert (printed.count("%"), "note" in printed) == (3, False)


def test_predict_answers_for_the_good_files_and_names_the_bad(cli, trained):
    Path("broken.png").write_text("no picture")
    printed = cli("predict", "run", "broken.png", "gone.png", "images/test/<b>/1.png", status=1)
    assert all(text in printed for text in ("broken.png is damaged", "gone.png", "1.png: <b>"))


def test_what_is_not_a_run_is_explained(cli, trained):
    assert "no run at nowhere" in cli("eval", "nowhere", status=1)
    assert "holds no checkpoint" in cli("eval", "images", status=1)
    assert "not from `minidl train`" in cli("eval", "run/weights.safetensors", status=1)
    assert "trained with --norm" in cli("eval", "run", "--norm", "group", status=1)
    path = Path("run/checkpoint.safetensors")
    path.write_bytes(path.read_bytes()[:-100])
    assert "cut off" in cli("eval", "run", status=1)
