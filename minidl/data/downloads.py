"""The data sets that are known by name: where to get them, their checksums, and the cache."""

import os
from pathlib import Path
from typing import NamedTuple

_TIMEOUT_SECONDS = 15


class Source(NamedTuple):
    mirrors: tuple[str, ...]
    sha256: dict[str, str]  # by file name


_CIFAR_MIRRORS = ("https://www.cs.toronto.edu/~kriz/", "https://cave.cs.toronto.edu/kriz/")

SOURCES = {
    "mnist": Source(
        ("https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"),
        {
            "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
    ),
    "fashion-mnist": Source(
        (
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        {
            "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        },
    ),
    "cifar10": Source(
        _CIFAR_MIRRORS,
        {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
    ),
    "cifar100": Source(
        _CIFAR_MIRRORS,
        {"cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"},
    ),
}


def fetch(name: str, folder: Path | None = None) -> Path:
    """The folder of the data set `name`, by default in the cache, after downloading the files that it lacks.

    A download gets its name only once its checksum fits. A file that is already there is not checked again,
    since a repacked copy that the user put there has another checksum and is just as good.
    """
    import pooch

    folder = folder or Path(os.environ.get("MINIDL_DATA") or pooch.os_cache("minidl")).expanduser() / name
    source = SOURCES[name]
    missing = [
        file
        for file in source.sha256
        if not any((folder / copy).is_file() for copy in (file, file.removesuffix(".gz")))
    ]
    for index, file in enumerate(missing):
        failures = []
        for mirror in source.mirrors:
            if not (cause := _download(mirror, source.sha256[file], folder / file)):
                break
            failures.append(f"  {mirror}{file}: {cause}")
        else:
            raise OSError(
                f"Could not download {name}:\n" + "\n".join(failures) + "\n"
                f"Put {', '.join(missing[index:])} into {folder}, or give the path of a copy that you have. "
                "The data set 'sample' needs no network."
            )
    return folder


def _download(mirror: str, sha256: str, path: Path) -> str | None:
    """Why it failed, if it did."""
    import pooch

    store = pooch.Pooch(path.parent, mirror, {path.name: f"sha256:{sha256}"}, retry_if_failed=2)
    try:
        store.fetch(path.name, downloader=pooch.HTTPDownloader(progressbar=True, timeout=_TIMEOUT_SECONDS))
    except ValueError:
        return "wrong checksum"
    except OSError as error:  # the errors of requests are OSErrors too
        status = getattr(getattr(error, "response", None), "status_code", None)
        return f"HTTP {status}" if status else error.strerror or type(error).__name__
    path.chmod(path.parent.stat().st_mode & 0o666)  # pooch leaves it to its owner alone; the folder has the umask
    return None
