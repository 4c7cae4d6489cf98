"""Data by name, against a server on the loopback address. No test knows the real mirrors."""

import hashlib
import os
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import pytest

from minidl.data import downloads, load
from minidl.vision import datasets
from tests.data import forms
from tests.data.forms import COLOUR, GREY, assert_same, put

IMAGES = "train-images-idx3-ubyte.gz"


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """Serves every named data set at /second/. The first mirror, /first/, has only what a test puts there."""
    root, requests = tmp_path / "site", []
    forms.write_idx(root / "second", name="{}-{}-idx{}-ubyte.gz", packed=True)
    for count in (10, 100):
        archive = forms.pack(forms.write_cifar_binary(tmp_path / "cifar", hundred=count == 100), "gztar")
        archive.rename(root / f"second/cifar-{count}-binary.tar.gz")

    faults = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            fault = faults.pop() if faults and self.path.startswith("/second") else None
            if fault == "cut":
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 999\r\n\r\nthe start")
            elif fault:
                self.send_error(fault)
            else:
                super().do_GET()

        def log_request(self, *_):
            requests.append(self.path)

    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=root))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    mirrors = tuple(f"http://127.0.0.1:{server.server_port}/{name}/" for name in ("first", "second"))
    sources = {
        name: downloads.Source(
            mirrors, {file: hashlib.sha256((root / "second" / file).read_bytes()).hexdigest() for file in source.sha256}
        )
        for name, source in downloads.SOURCES.items()
    }
    monkeypatch.setattr(downloads, "SOURCES", sources)
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setenv("MINIDL_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)

    def stop():
        server.shutdown()
        server.server_close()

    yield SimpleNamespace(root=root, requests=requests, cache=tmp_path / "cache", stop=stop, faults=faults)
    stop()


@pytest.mark.parametrize(
    ("name", "data"), [("mnist", GREY), ("FashionMNIST", GREY), ("cifar10", COLOUR), ("CIFAR-100", COLOUR)]
)
def test_a_name_is_downloaded_once(name, data, site):
    assert_same(load(name), data)
    site.requests.clear()
    assert_same(load(name), data)
    assert site.requests == []


def test_mnist_and_fashion_mnist_do_not_share_files(site):
    assert (load("mnist").classes[1], load("fashion-mnist").classes[1]) == ("1", "Trouser")
    assert site.requests.count(f"/second/{IMAGES}") == 2


def test_a_mirror_with_the_wrong_bytes_is_passed_over(site):
    put(site.root / "first" / IMAGES, b"<html>Please log in</html>")
    assert_same(load("mnist"), GREY)


@pytest.mark.parametrize(("name", "data", "place"), [("MNIST", GREY, "MNIST/raw"), ("CIFAR100", COLOUR, ".")])
def test_a_vision_dataset_is_downloaded_into_its_root(name, data, place, site, tmp_path):
    assert getattr(datasets, name)("root", download=True).class_to_idx
    site.stop()
    assert [label for _, label in getattr(datasets, name)("root", train=False)] == data.test.labels.tolist()
    assert list((tmp_path / "root" / place).glob("*.gz")) and not site.cache.exists()


def test_a_download_with_the_wrong_checksum_is_not_kept(site):
    put(site.root / "second" / IMAGES, b"other bytes")
    with pytest.raises(OSError, match=rf"first/{IMAGES}: HTTP 404\n.*second/{IMAGES}: wrong checksum"):
        load("mnist")
    assert list((site.cache / "mnist").iterdir()) == []


def test_offline_the_message_says_which_files_to_put_where_and_that_works(site):
    site.stop()
    with pytest.raises(OSError, match="Could not download mnist") as caught:
        load("mnist")
    assert all(str(part) in str(caught.value) for part in (site.cache / "mnist", *downloads.SOURCES["mnist"].sha256))
    forms.write_idx(site.cache / "mnist")  # unpacked, so no checksum fits
    assert_same(load("mnist"), GREY)


def test_a_folder_of_the_same_name_goes_first_if_it_holds_data(site, tmp_path):
    put(tmp_path / "cifar10/train.py", b"print()")
    assert_same(load("cifar10"), COLOUR)
    forms.write_npz(tmp_path / "cifar10", GREY)
    assert_same(load("cifar10"), GREY)


def test_a_passing_fault_is_tried_again(site):
    site.faults += [503, "cut"]
    assert_same(load("cifar10"), COLOUR)
    assert site.requests.count("/first/cifar-10-binary.tar.gz") == 3 and not site.faults


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_a_download_can_be_read_by_whoever_the_umask_allows(site):
    earlier = os.umask(0o027)
    try:
        load("cifar10")
    finally:
        os.umask(earlier)
    assert [path.stat().st_mode & 0o777 for path in (site.cache / "cifar10").iterdir()] == [0o640]
