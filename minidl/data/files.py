"""The files under a path, whether they lie in a folder or in an archive, and the limits on their size."""

import contextlib
import errno
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath

MAX_BYTES = 4 * 2**30
MAX_FILES = 1_000_000
# Image data packs about 10 to 1, so only a decompression bomb comes near these two.
MAX_PACKING_RATIO = 200
ALWAYS_UNPACKED_BYTES = 64 * 2**20

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_CHUNK_BYTES = 2**20
_SLOW_BYTES = 4 * 2**20


class DataError(ValueError):
    """Data that cannot be used. The message names the file and the cause."""


@dataclass(frozen=True)
class File:
    """A file on disk, or a member of an archive. A member's `path` runs through the archive as through a folder."""

    path: PurePath
    size: int
    read_raw: Callable[[], bytes]

    @classmethod
    def on_disk(cls, path: Path) -> "File":
        return cls(path, path.stat().st_size if path.is_file() else 0, path.read_bytes)

    @property
    def name(self) -> str:
        """The name to match against: in lower case and without `.gz`."""
        return self.path.name.lower().removesuffix(".gz")

    def read(self) -> bytes:
        """The content, gunzipped if its first bytes say so: a name may lie."""
        check_size(self.path, self.size)
        with reading(self.path):
            content = self.read_raw()
            if content.startswith(b"\x1f\x8b"):
                content = _gunzip(self.path, content)
        if not content:
            raise DataError(f"{self.path} is empty. Download or copy it again.")
        if content[:100].lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
            raise DataError(f"{self.path} is a web page, probably the error page of a failed download. Get it again.")
        return content


@contextlib.contextmanager
def reading(path: PurePath | str) -> Iterator[None]:
    """Name `path` in whatever a decoder raises. On damaged input, decoders raise errors of nearly every type."""
    try:
        yield
    except (DataError, FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.EINVAL:  # Windows' answer to a name such as *.png
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path)) from error
        cause = str(error) or type(error).__name__
        raise DataError(f"{path} is damaged or cut off ({cause}). Download or copy it again.") from error


def warn(message: str) -> None:
    """Tell the user of a choice that was made for them, at the line where they called into this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def announce(message: str) -> None:
    """Say that something slow begins. The command line prints this, and a program hears it through `logging`."""
    logging.getLogger(__package__).info(message)


def check_size(path: PurePath, size: int, packed_size: int | None = None) -> None:
    """Refuse `size` bytes if that is past the limit, or more than `packed_size` bytes plausibly unpack to."""
    if size > MAX_BYTES:
        raise DataError(
            f"{path} is too large: it claims {size:,} bytes, and the limit is {MAX_BYTES // 2**30} GiB, "
            "since data is held in memory. If the file is not damaged, use a part of it."
        )
    if packed_size is not None and size > max(ALWAYS_UNPACKED_BYTES, MAX_PACKING_RATIO * packed_size):
        raise DataError(
            f"{path} is too large when unpacked: {packed_size:,} bytes claim to hold {size:,} or more, and the limit "
            f"is {MAX_PACKING_RATIO} to 1. If you trust the file, unpack it yourself."
        )


def is_archive(path: PurePath) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


def list_folder(folder: Path) -> list[File]:
    """Every file below `folder`, without the litter that operating systems and notebooks leave."""
    files: list[File] = []
    pending: list[tuple[Path, frozenset[Path]]] = [(folder, frozenset())]
    while pending:
        current, ancestors = pending.pop()
        target = current.resolve()
        if target in ancestors:  # a link back up the tree
            continue
        for name in os.listdir(current):
            path = current / name
            if is_litter(name):
                continue
            if path.is_dir():
                pending.append((path, ancestors | {target}))
            elif path.is_file() or not path.exists():  # a broken link is reported if it is read; a pipe would hang
                files.append(File.on_disk(path))
        _check_count(folder, len(files))
    return files


def list_archive(archive: File) -> list[File]:
    """The members of a zip or tar archive, without litter. Nothing is written to disk."""
    check_size(archive.path, archive.size)
    if archive.size > _SLOW_BYTES:
        announce(f"Unpacking {archive.path} ({archive.size / 1e6:,.0f} MB)")
    with reading(archive.path):
        content = archive.read_raw()
        members = _zip_members if content.startswith(b"PK") else _tar_members
        files = {}
        for name, size, read in members(archive.path, content):
            parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
            if not any(is_litter(part) for part in parts):
                path = archive.path.joinpath(*parts)
                files[path] = File(path, size, read)  # as when unpacking, the last member of a name counts
    return list(files.values())


_Members = Iterator[tuple[str, int, Callable[[], bytes]]]


def _zip_members(path: PurePath, content: bytes) -> _Members:
    import zipfile

    archive = zipfile.ZipFile(io.BytesIO(content))
    members = [member for member in archive.infolist() if not member.is_dir()]
    _check_count(path, len(members))
    check_size(path, sum(member.file_size for member in members), len(content))

    def read(member: zipfile.ZipInfo) -> bytes:
        try:
            stream = archive.open(member)
        except RuntimeError as error:  # a password; or Deflate64, which Windows Explorer uses for large archives
            raise DataError(
                f"{path} cannot be read as it is ({error}). Unpack it yourself, and give the folder."
            ) from None
        with stream:
            return stream.read(member.file_size + 1)  # without a count, all is unpacked before the size is compared

    for member in members:
        name = member.filename
        if not member.flag_bits & 0x800:  # the mark of UTF-8, which some packers leave out
            with contextlib.suppress(UnicodeError):
                name = name.encode("cp437").decode()
        yield name, member.file_size, partial(read, member)


def _tar_members(path: PurePath, content: bytes) -> _Members:
    """Read every member as it comes by: going back in a compressed stream would unpack it again from the start."""
    import tarfile

    class CheckedHeader(tarfile.TarInfo):
        def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:  # tarfile's hook for subclasses
            check_size(path, self.offset + self.size, len(content))  # long names come as members that iteration hides
            return super()._proc_member(archive)  # type: ignore[misc]

    try:
        archive = tarfile.open(fileobj=io.BytesIO(content), tarinfo=CheckedHeader)  # noqa: SIM115 (it lies in memory)
    except tarfile.ReadError:
        raise ValueError("it does not start as a zip or tar archive does") from None
    contents: dict[str, bytes] = {}
    total = 0
    for count, member in enumerate(archive, start=1):
        total += member.size
        _check_count(path, count)
        check_size(path, total, len(content))
        if member.islnk():  # tar stores a second name of the same file as a link to the first
            contents[member.name] = contents[member.linkname]
        elif member.isfile() and (stream := archive.extractfile(member)):
            contents[member.name] = stream.read()
        elif member.issym() and not is_litter(PurePath(member.name).name):
            raise DataError(f"{path / member.name} is a symbolic link. Pack the files themselves, with `tar -h`.")
    # tarfile takes a cut or a damaged header for the end. Reading on to the real end also verifies the checksum.
    assert archive.fileobj is not None
    found_end_block = archive.fileobj.tell() - archive.offset == tarfile.BLOCKSIZE
    if not found_end_block or archive.fileobj.read(ALWAYS_UNPACKED_BYTES).strip(b"\0"):
        raise ValueError("the archive has no proper end")
    for name, data in contents.items():
        yield name, len(data), partial(bytes, data)


def _gunzip(path: PurePath, packed: bytes) -> bytes:
    import gzip

    unpacked = io.BytesIO()
    with gzip.open(io.BytesIO(packed)) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            unpacked.write(chunk)
            check_size(path, unpacked.tell(), len(packed))
    return unpacked.getvalue()


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir")


def _check_count(path: PurePath, count: int) -> None:
    if count > MAX_FILES:
        raise DataError(f"{path} holds more than {MAX_FILES:,} files, which is the limit. Name the data's own folder.")
