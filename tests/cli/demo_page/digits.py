"""Synthetic digits, and a server for a run that has learned them."""

import base64
import contextlib
import io
import threading

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from minidl.cli.demo_page.server import DemoServer

STROKES = [[(14, 5), (8, 14), (14, 23), (20, 14), (14, 5)], [(14, 4), (14, 24)], [(7, 8), (20, 8), (12, 26)]]


def digit(label, shift=(0, 0), pen=3):
    picture = Image.new("L", (28, 28))
    ImageDraw.Draw(picture).line([(x + shift[0], y + shift[1]) for x, y in STROKES[label]], 255, pen)
    return picture


def tight_seven():
    picture = Image.new("L", (280, 280))
    ImageDraw.Draw(picture).line([(10 * x, 10 * y) for x, y in STROKES[2]], 255, 16, "curve")
    return ImageOps.invert(picture.crop(picture.getbbox()))


def png(picture):
    picture.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def pixels(url):
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB"))


def serve(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()


@contextlib.contextmanager
def serving(classifier, **options):
    with DemoServer(classifier, **options) as server:
        serve(server)
        try:
            yield server
        finally:
            server.shutdown()
