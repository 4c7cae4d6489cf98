"""Open a page on which to draw for a trained run, and to look inside it.

The page shows the input as the model gets it, the class probabilities, the feature maps before and after each norm,
and the gradient of a class's score with respect to the pixels. Only this computer can reach it. Ctrl-C stops it.
"""

import argparse
import threading
import webbrowser

from minidl.cli.options import add_run
from minidl.training import load_classifier


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--data", metavar="NAME|PATH", help="offer this data's test images (default: the run's own)")
    parser.add_argument("--port", type=int, default=0, metavar="N", help="listen on this port (default: a free one)")
    parser.add_argument("--no-browser", action="store_true", help="only print the page's address")


def run(args: argparse.Namespace) -> None:
    from minidl.cli.demo_page.server import DemoServer  # the other commands need no HTTP

    classifier = load_classifier(args.run, device=args.device, model=args.model, norm=args.norm)
    try:
        server = DemoServer(classifier, args.port, args.data)
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot listen on port {args.port} ({error}). Leave out --port to get a free one.") from error
    with server:
        print(f"The demo is at {server.url}  (Ctrl-C stops it)", flush=True)
        if not args.no_browser:  # a browser in the terminal would not return before it has the page
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        server.serve_forever()
