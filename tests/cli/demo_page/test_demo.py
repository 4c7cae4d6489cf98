"""The demo: what it computes, and what its server and its commands answer."""

import contextlib
import http.client
import json
import socket
import threading

import numpy as np
import pytest
from PIL import Image

import minidl
from minidl import nn
from minidl.backend.seam import reference_kernels
from minidl.cli import main
from minidl.cli.demo_page.server import MOST_BYTES, DemoServer
from minidl.cli.demo_page.views import answer, look_inside
from minidl.training import Classifier, Settings, load_classifier
from minidl.training.batches import Inputs
from tests.cli.demo_page.digits import digit, pixels, png, serving, tight_seven


@pytest.fixture(autouse=True)
def plain_and_seeded():
    minidl.manual_seed(0)
    with reference_kernels():
        yield


@pytest.fixture
def server(run):
    with serving(load_classifier(run)) as server:
        yield server


def ask(server, path, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection(*server.server_address, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


# What it computes


def untrained(shape=(3, 8, 8), **settings):
    inputs = Inputs(shape, (0.3, 0.4, 0.5)[: shape[0]], (0.1, 0.2, 0.4)[: shape[0]])
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    return Classifier.untrained(Settings(**settings), inputs, ["a", "b", "c"]), image


def test_the_gradient_is_that_of_the_chosen_score_for_the_pixels():
    classifier, image = untrained(norm="group", dtype="float64")
    inside, direction = look_inside(classifier, image, target=2), np.random.default_rng(1).normal(size=image.shape)
    moved = np.array([image + 1e-4 * direction, image - 1e-4 * direction])
    above, below = classifier.model(minidl.tensor(classifier.inputs.scale(moved, classifier.settings)))[:, 2].tolist()
    assert (inside.gradient * direction).sum() == pytest.approx((above - below) / 2e-4, rel=1e-5)
    np.testing.assert_allclose(inside.probabilities, classifier.probabilities(image[None])[0])
    assert not any(parameter.grad is not None for parameter in classifier.model.parameters())


def test_the_maps_are_those_before_and_after_each_norm(device):
    classifier, image = untrained(norm="instance", device=device)
    first, second = look_inside(classifier, image).layers
    x = minidl.Tensor(classifier.inputs.scale(image[None], classifier.settings))
    np.testing.assert_allclose(first.before, classifier.model[0](x).detach().cpu().numpy(), atol=1e-4)
    np.testing.assert_allclose(second.after.std((2, 3)), np.ones((1, 64)), atol=1e-2)
    assert (first.name, second.name) == ("1", "5") and not classifier.model[1]._has_hooks()


@pytest.mark.parametrize(
    ("model", "shape", "count", "first_size"),
    [
        ("cnn", (1, 5, 7), 2, (2 * 6 - 1, 16 * 8 - 1)),
        ("mlp", (1, 5, 7), 2, (4, 64)),
        ("resnet20", (3, 4, 4), 21, (4, 16 * 5 - 1)),
        ("vit:depth=1,width=32,qk_norm=true", (3, 8, 8), 5, (2 * 3 - 1, 16 * 3 - 1)),
        ("vit:depth=1,width=32", (3, 8, 12), 3, (6, 32)),
    ],
)
def test_every_kind_of_layer_gets_a_picture(model, shape, count, first_size):
    classifier, image = untrained(shape, model=model)
    result = answer(classifier, image, None)
    assert len(result["layers"]) == count
    assert pixels(result["layers"][0]["before"]["picture"]).shape[:2] == first_size
    assert np.array_equal(pixels(result["input"]), np.broadcast_to(image, (3, *shape[1:])).transpose(1, 2, 0))


def test_a_model_without_norms_shows_its_layers_and_red_is_above_zero():
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 2))
    model[1].weight.data.copy_(minidl.tensor([[1.0, -1.0], [0.0, 0.0]]))
    classifier = Classifier(model, Inputs((1, 1, 2), (0.5,), (1.0,)), ["a", "b"], Settings())
    result = answer(classifier, np.zeros((1, 1, 2), np.uint8), 0)
    assert [(layer["title"], layer["before"]) for layer in result["layers"]] == [("1: Linear", None)]
    assert pixels(result["gradient"])[0].argmax(1).tolist() == [0, 2]


# The server


def test_it_serves_its_own_page_on_this_computer_and_nothing_else(server):
    assert server.server_address[0] == "127.0.0.1"
    assert [ask(server, path)[0] for path in ("/", "/page.js", "/run", "/examples")] == [200] * 4
    assert {ask(server, path)[0] for path in ("/server.py", "/../__init__.py", "/checkpoint.safetensors")} == {404}
    assert ask(server, "/run", Host="example.test")[0] == 403
    assert ask(server, "/look", png(digit(0)), Origin="http://example.test")[0] == 403


def test_a_bad_upload_gets_a_reason_and_the_next_an_answer(server):
    assert ask(server, "/look", b"", **{"Content-Length": str(MOST_BYTES + 1)}) == (
        413,
        "The limit for a file is 32 MiB.",
    )
    assert ask(server, "/look", b"", **{"Content-Length": "-1"})[0] == 411
    for path, body, reason in [
        ("/look?drawing", b"words", "not an image"),
        ("/look", b"\x1f\x8b", "gzip"),
        ("/look?target=3", png(digit(0)), "below 3"),
        ("/look?example=-1", b"", "below 6"),
    ]:
        status, text = ask(server, path, body)
        assert status == 400 and reason in text
    assert json.loads(ask(server, "/look?drawing", png(Image.new("L", (9, 9))))[1]) == {
        "words": "Blank: no ink was found"
    }
    assert json.loads(ask(server, "/look", png(digit(2)))[1])["target"] == 2


def test_it_works_without_the_data(run, tmp_path):
    with serving(load_classifier(run), data=str(tmp_path / "gone")) as server:
        status, reason = ask(server, "/examples")
        assert status == 400 and "gone" in reason
        assert json.loads(ask(server, "/look?drawing", png(digit(1)))[1])["target"] == 1


# The commands


def test_demo_prints_and_opens_its_address(run, monkeypatch, capsys):
    opened = []
    has_opened = threading.Event()
    monkeypatch.setattr("webbrowser.open", lambda url: (opened.append(url), has_opened.set()))
    monkeypatch.setattr(DemoServer, "serve_forever", lambda _: has_opened.wait(30))
    assert main(["demo", str(run)]) == 0
    assert opened[0].startswith("http://127.0.0.1:") and opened[0] in capsys.readouterr().out
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["demo", str(run), "--port", str(taken.getsockname()[1])]) == 1
    assert "Leave out --port" in capsys.readouterr().err


def test_predict_reads_a_drawing_and_plots_what_the_model_saw(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    paper = Image.new("L", (400, 300), 255)
    paper.save("blank.png")
    paper.paste(0, (300, 10), digit(2, pen=1).resize((84, 84)))
    paper.save("$7^$.png")
    assert main(["predict", str(run), "$7^$.png"]) == 0
    assert "--drawing" in capsys.readouterr().err
    assert main(["predict", str(run), "$7^$.png", "blank.png", "--drawing", "--plot", "new/seen.png"]) == 0
    seven, blank, _ = capsys.readouterr().out.splitlines()
    assert seven.startswith("$7^$.png: 2 (") and blank == "blank.png: blank, no ink was found"
    is_black = np.array(Image.open("new/seen.png").convert("L")) < 30
    assert [half.mean() > 0.25 for half in np.array_split(is_black, 2, 1)] == [True, False]
    assert main(["predict", str(run), "blank.png", "--plot", "./blank.png"]) == 1
    assert Image.open("blank.png").size == (400, 300)


def test_predict_keeps_the_bar_of_a_tightly_cropped_seven(run, tmp_path, capsys):
    (tmp_path / "seven.png").write_bytes(png(tight_seven()))
    assert main(["predict", str(run), str(tmp_path / "seven.png"), "--drawing"]) == 0
    assert "seven.png: 2 (" in capsys.readouterr().out


def test_export_writes_a_file_that_reads_the_digits(run, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    assert main(["export", str(run), str(run / "weights.safetensors")]) == 1
    assert main(["export", str(run), str(tmp_path / "model.onnx")]) == 0
    images = np.array([digit(label) for label in range(3)], np.float32)[:, None]
    (scores,) = runtime.InferenceSession(str(tmp_path / "model.onnx")).run(None, {"input": images})
    assert scores.argmax(1).tolist() == [0, 1, 2]
