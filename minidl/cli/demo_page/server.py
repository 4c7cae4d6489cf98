"""A server for one page, on this computer alone. It reads no file that a request names, and writes none.

GET /, /page.js    the page
GET /run           the model's name and classes
GET /examples      some test images
POST /look         `views.answer` for the image file ?name in the body, or for ?example=N; also ?drawing and ?target=N
"""

import contextlib
import functools
import json
import os
import threading
import uuid
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from pathlib import PurePath
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl

import numpy as np

from minidl.cli.demo_page import views
from minidl.data import Split
from minidl.data.files import DataError, File
from minidl.data.images import SUFFIXES, decode
from minidl.training import Classifier
from minidl.training.drawings import has_dark_ground, read_drawing

MOST_BYTES = 32 * 2**20
_EXAMPLES = 20
_STROKES = 0.2  # images that are darker than this on average are taken for handwriting: MNIST has 0.13, Fashion 0.29
_FILES = {"/": ("page.html", "text/html"), "/page.js": ("page.js", "text/javascript")}
_POLICY = "default-src 'self'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"


class DemoServer(ThreadingTCPServer):
    """Listens on 127.0.0.1 as soon as it is made. Port 0 takes a free one, and `data` is as for `test_split`."""

    daemon_threads = True
    allow_reuse_address = os.name != "nt"  # where it would let two servers share a port

    def __init__(self, classifier: Classifier, port: int = 0, data: str | None = None) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.classifier, self.data = classifier, data
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"
        self._id = uuid.uuid4().hex  # by which an open page notices a restart
        self._model_in_use = threading.Lock()

    def describe(self) -> dict[str, Any]:
        inputs, settings = self.classifier.inputs, self.classifier.settings
        return {
            "id": self._id,
            "title": settings.title,
            "classes": self.classifier.classes,
            "hasDarkGround": has_dark_ground(inputs),
            "isHandwriting": bool(np.mean(inputs.mean) < _STROKES),
            "mostBytes": MOST_BYTES,
        }

    @functools.cached_property
    def examples(self) -> Split:
        """The first test image of each class, then the second, and so on. The page works without them."""
        test = self.classifier.test_split(self.data)
        order = np.argsort(test.labels, kind="stable")
        ranks = np.arange(len(order)) - np.searchsorted(test.labels[order], test.labels[order])
        chosen = order[np.argsort(ranks, kind="stable")[:_EXAMPLES]]
        return Split(test.images[chosen], test.labels[chosen])

    def thumbnails(self) -> list[dict[str, Any]]:
        pairs = zip(self.examples.images, self.examples.labels.tolist(), strict=True)
        return [{"picture": views.picture_of(image), "label": label} for image, label in pairs]

    def look(self, content: bytes, options: dict[str, str]) -> dict[str, Any]:
        target = _number(options, "target", len(self.classifier.classes)) if "target" in options else None
        image: np.ndarray | None
        with self._model_in_use:
            if "example" in options:
                image = self.examples.images[_number(options, "example", len(self.examples))]
            else:
                file = File(PurePath(options.get("name", "This file")), len(content), lambda: content)
                image = _read(file, self.classifier, "drawing" in options)
            if image is None:
                return {"words": "Blank: no ink was found"}
            return views.answer(self.classifier, image, target)


def _read(file: File, classifier: Classifier, is_drawing: bool) -> np.ndarray | None:
    inputs = classifier.inputs
    if file.read_raw().startswith(b"\x1f\x8b"):  # it would be unpacked, far past the limit on uploads
        raise ValueError(f"{file.path} is a gzip archive. Unpack it first.")
    channels, *size = inputs.shape
    try:
        if is_drawing:
            return read_drawing(file, inputs)
        return np.broadcast_to(decode(file, (3 if channels == 3 else 1, *size), classifier.white), inputs.shape)
    except DataError:
        if file.name.endswith(SUFFIXES):
            raise
        raise ValueError(f"{file.path} is not an image that minidl reads. Open a PNG or JPEG file.") from None


def _number(options: dict[str, str], name: str, count: int) -> int:
    if not options[name].isdecimal() or int(options[name]) >= count:
        raise ValueError(f"{name} must be a whole number below {count}.")
    return int(options[name])


class _Handler(BaseHTTPRequestHandler):
    server: DemoServer
    timeout, disable_nagle_algorithm = 30, True

    def do_GET(self) -> None:
        if not self._is_from_our_page():
            return
        if self.path in _FILES:
            name, kind = _FILES[self.path]
            self._send(HTTPStatus.OK, kind, (resources.files("minidl.cli.demo_page") / name).read_bytes())
        elif self.path in ("/run", "/examples"):
            self._answer(self.server.describe if self.path == "/run" else self.server.thumbnails)
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")

    def do_POST(self) -> None:
        if not self._is_from_our_page():
            return
        path, _, query = self.path.partition("?")
        length = self.headers.get("Content-Length", "")
        if path != "/look":
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")
        elif not length.isdecimal():
            self._refuse(HTTPStatus.LENGTH_REQUIRED, "An upload must state its length.")
        elif float(length) > MOST_BYTES:
            self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The limit for a file is {MOST_BYTES // 2**20} MiB.")
        else:
            content, options = self.rfile.read(int(length)), dict(parse_qsl(query, keep_blank_values=True))
            self._answer(lambda: self.server.look(content, options))

    def _is_from_our_page(self) -> bool:
        """Any site that is open in the browser can send requests here, but only under its own name."""
        host = self.headers.get("Host", "")
        is_local = host.partition(":")[0] in ("127.0.0.1", "localhost")
        if is_local and self.headers.get("Origin") in (None, f"http://{host}"):
            return True
        self._refuse(HTTPStatus.FORBIDDEN, f"Open {self.server.url}")
        return False

    def _answer(self, compute: Callable[[], object]) -> None:
        try:
            result = compute()
        except Exception as error:  # a bad file, missing data, or whatever a user's own model raises
            self._refuse(HTTPStatus.BAD_REQUEST, str(error) or type(error).__name__)
        else:
            self._send(HTTPStatus.OK, "application/json", json.dumps(result).encode())

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._send(status, "text/plain", reason.encode(errors="replace"))

    def _send(self, status: HTTPStatus, kind: str, content: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Content-Security-Policy", _POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(content)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the page was closed or reloaded meanwhile
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each stroke would bury the address."""
