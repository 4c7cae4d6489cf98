"""CSV with one image a row: the label and then the pixels, or a label column that the header names."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from minidl.data.files import DataError, File, warn
from minidl.data.splits import MAX_CLASSES, Found, class_name, flat_image_shape, make_split, upright

MAX_LINE_CHARACTERS = 2**24
_LABEL_NAMES = ("label", "labels", "class", "target", "y", "digit", "category")
_ROW_NUMBER_NAMES = ("", "id", "index", "imageid", "unnamed: 0")
_PIXEL_NAME = re.compile(r"pixel_?(\d{1,9})")
_DELIMITERS = ",;\t"
_ROWS_AT_ONCE = 256
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # a table has too few words to tell more of them apart

_Line = tuple[int, str]  # the line's number, counted from 1, and its text


class _NoLabelsError(DataError):
    """The table holds only pixels, as Kaggle's test.csv does."""


class _Table(NamedTuple):
    pixels: np.ndarray
    labels: list[str]
    line_numbers: list[int]
    is_label_last: bool


def accepts(file: File) -> bool:
    return file.name.endswith((".csv", ".tsv"))


def read(files: list[File]) -> Found:
    """Read one table, or the training and the test table among several."""
    train_file, test_file = _choose(files)
    train = _read_table(train_file)
    tables = {train_file.path: train}
    if test_file:
        try:
            tables[test_file.path] = _read_table(test_file, train.is_label_last)
        except _NoLabelsError:
            warn(f"{test_file.path} has no label column, so it cannot serve as the test split.")

    are_names = sum(_number(label) is None for label in train.labels) > len(train.labels) / 2
    classes = sorted(set(train.labels) - {""}) if are_names else None
    label_of = {name: label for label, name in enumerate(classes or [])}
    splits = []
    for path, table in tables.items():
        labels = [label_of.get(text) if are_names else _number(text) for text in table.labels]
        for label, text, line_number in zip(labels, table.labels, table.line_numbers, strict=True):
            if label is None or not 0 <= label < MAX_CLASSES or label % 1:
                wanted = "a class of the training table" if are_names else f"a whole number from 0 to {MAX_CLASSES - 1}"
                raise DataError(f"{path}, line {line_number}: the label {text[:40]!r} is not {wanted}. Mend the row.")
        splits.append(make_split(upright(table.pixels, train_file), np.array(labels), path))
    return Found(splits[0], splits[1] if len(splits) > 1 else None, classes, is_flat=True)


def _choose(files: list[File]) -> tuple[File, File | None]:
    if len(files) == 1:
        return files[0], None
    trains = [file for file in files if "train" in file.name]
    tests = [file for file in files if re.search("test|t10k", file.name) and file not in trains]
    tests = tests or [file for file in files if re.search(r"val(id|idation)?\b", file.name) and file not in trains]
    if len(trains) != 1 or len(tests) > 1:
        raise DataError(
            f"{files[0].path.parent} holds the tables {', '.join(file.path.name for file in files[:10])}. "
            "Name one of them, or keep one with 'train' and one with 'test' in its name."
        )
    return trains[0], tests[0] if tests else None


def _read_table(file: File, is_label_last: bool | None = None) -> _Table:
    """`is_label_last` settles the order for a table without a header. If it is None, the values decide."""
    delimiter, header, width, lines = _read_top(file)
    label_column, pixel_columns = _find_columns(file, header, width, is_label_last)
    blocks, labels, line_numbers = [], [], []
    while rows := list(islice(lines, _ROWS_AT_ONCE)):
        pixels, texts = _parse(file, rows, delimiter, width, label_column, pixel_columns)
        as_bytes = np.nan_to_num(pixels).clip(0, 255).astype(np.uint8)
        blocks.append(as_bytes if np.array_equal(as_bytes, pixels) else pixels)
        labels += [class_name(text) for text in texts]
        line_numbers += [number for number, _ in rows]
    if not blocks:
        raise DataError(f"{file.path} has a header but no rows of pixels.")
    pixels = np.concatenate(blocks)

    if is_label_last is None and not set(header) & set(_LABEL_NAMES) and label_column == 0:
        first = np.array([_number(text) for text in labels], float)
        if _look_like_labels(pixels[:, -1]) and not _look_like_labels(first) and not np.isnan(first).any():
            warn(f"{file.path}: took the last column for the label. To be sure, add a header that names it 'label'.")
            return _read_table(file, is_label_last=True)
    if pixels.dtype != np.uint8 and not 0 <= pixels.min() <= pixels.max() <= 1:
        row, column = np.argwhere((pixels < 0) | (pixels > 255) | (pixels != np.round(pixels)))[0]
        raise DataError(
            f"{file.path}, line {line_numbers[row]}, column {pixel_columns[column] + 1} is {pixels[row, column]:g}. "
            "Pixels must all be whole numbers from 0 to 255, or all be fractions from 0 to 1."
        )
    if pixels.dtype == np.uint8 and pixels.max() == 1:  # fractions all the same, of a black and white image
        pixels *= 255
    return _Table(pixels, labels, line_numbers, label_column == width - 1)


def _lines(file: File) -> Iterator[_Line]:
    """The lines that hold something, without the empty cells that a spreadsheet pads them with."""
    text = io.TextIOWrapper(io.BytesIO(_as_utf8(file)), encoding="utf-8-sig")
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), start=1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise DataError(f"{file.path}, line {number}: longer than the limit of {len(line):,} characters.")
        if line.strip(_DELIMITERS + ' "\n'):
            yield number, line.rstrip(_DELIMITERS + " \n")


def _as_utf8(file: File) -> bytes:
    from charset_normalizer import from_bytes

    if not (matches := from_bytes(file.read(), cp_isolation=_ENCODINGS, threshold=math.inf)):
        raise DataError(f"{file.path} is not text in a known encoding. In a spreadsheet, save it as 'CSV UTF-8'.")
    return min(matches, key=lambda match: match.encoding == "cp1252").output()  # which fits nearly any bytes


def _read_top(file: File) -> tuple[str, list[str], int, Iterator[_Line]]:
    """The delimiter, the header in lower case (empty if there is none), the number of columns, and the rows."""
    lines = _lines(file)
    top = list(islice(lines, 20))
    if not top:
        raise DataError(f"{file.path} holds no rows.")
    # A decimal comma may stand in every cell, so commas count for less.
    delimiter = max(_DELIMITERS, key=lambda mark: sum(text.count(mark) for _, text in top) / (2 if mark == "," else 1))
    rows = [_cells(file, line, delimiter) for line in top]
    widths = Counter(map(len, rows))
    width = max(widths, key=lambda count: count * widths[count])

    def is_text(cells: list[str]) -> bool:
        return sum(_number(cell) is None for cell in cells) >= len(cells) / 2

    start = next(index for index, row in enumerate(rows) if len(row) > width / 2 or not is_text(row))  # past a title
    header = [cell.lower() for cell in rows[start]]
    # pandas numbers the columns. A row of pixels could do the same, but not past 255.
    numbers = [_number(cell) for cell in header if cell.isdigit()]
    counts_up = numbers in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))
    if is_text(header) or (counts_up and (len(numbers) > 256 or set(header) & set(_LABEL_NAMES))):
        return delimiter, header, len(header), chain(top[start + 1 :], lines)
    return delimiter, [], width, chain(top[start:], lines)


def _find_columns(file: File, header: list[str], width: int, is_label_last: bool | None) -> tuple[int, list[int]]:
    """The label's column and those of the pixels."""
    columns = [column for column in range(width) if not header or header[column] not in _ROW_NUMBER_NAMES]
    named = [column for column in columns if header and header[column] in _LABEL_NAMES]
    not_pixels = [column for column in columns if header and not _PIXEL_NAME.fullmatch(header[column])]
    if len(not_pixels) == 1:
        named = not_pixels
    if not named and flat_image_shape(len(columns)):
        raise _NoLabelsError(f"{file.path} has {len(columns)} pixel columns and no label column. Use a table with one.")
    if len(named) > 1:
        raise DataError(f"{file.path} has several label columns: {', '.join(header[c] for c in named)}. Keep one.")
    label_column = named[0] if named else (max if is_label_last else min)(columns, default=0)
    columns = [column for column in columns if column != label_column]
    if named:
        columns = _numbered_columns(file, header, columns) or columns
    if not flat_image_shape(len(columns)):
        raise DataError(
            f"{file.path} has {len(columns)} columns besides the label, which is not a square image (784 for 28 by "
            "28). A row must be a label and the pixels, separated by commas, semicolons or tabs."
        )
    return label_column, columns


def _numbered_columns(file: File, header: list[str], columns: list[int]) -> list[int]:
    """Columns called pixel0, pixel1 and so on, in the order of their numbers, whatever a spreadsheet did to them."""
    matches = {column: _PIXEL_NAME.fullmatch(header[column]) for column in columns}
    number_of = {column: int(match[1]) for column, match in matches.items() if match}
    if len(set(number_of.values())) < len(number_of):
        raise DataError(f"{file.path} names a pixel twice in its header. Delete the copied column.")
    if number_of and (others := [header[column] for column in columns if column not in number_of]):
        warn(f"{file.path}: left out the columns that are neither label nor pixel: {', '.join(others[:10])}.")
    return sorted(number_of, key=number_of.__getitem__)


def _parse(
    file: File, rows: list[_Line], delimiter: str, width: int, label_column: int, pixel_columns: list[int]
) -> tuple[np.ndarray, list[str]]:
    """The pixels, as float32, and the text of each label."""
    labels = [""] * len(rows)
    pixels = np.empty((len(rows), len(pixel_columns)), np.float32)
    texts = [text for _, text in rows]
    dtype = np.int64 if all(text.replace(delimiter, "").isdigit() for text in texts) else np.float32
    try:  # NumPy reads plain numbers, whole ones above all, far faster than the loop below
        values = np.loadtxt(texts, dtype, comments=None, delimiter=delimiter, ndmin=2)
        if values.shape == (len(rows), width):
            labels = [text.split(delimiter, label_column + 1)[label_column].strip() for text in texts]
            return values[:, pixel_columns].astype(np.float32), labels
    except ValueError:
        pass
    for index, line in enumerate(rows):
        cells = _cells(file, line, delimiter)
        if len(cells) != width:
            raise DataError(f"{file.path}, line {line[0]}: {len(cells)} columns, not {width}. Mend or delete the row.")
        numbers = [_number(cells[column]) for column in pixel_columns]
        if None in numbers:
            column = pixel_columns[numbers.index(None)]
            raise DataError(
                f"{file.path}, line {line[0]}, column {column + 1}: {cells[column][:40]!r} is not a number. "
                "Mend or delete the row."
            )
        pixels[index], labels[index] = numbers, cells[label_column]
    return pixels, labels


def _cells(file: File, line: _Line, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line[1]], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise DataError(f"{file.path}, line {line[0]}: not a row of a table ({error}).") from None


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))  # no pixel reaches 1,000, so a comma is a decimal comma
    except ValueError:
        return None


def _look_like_labels(column: np.ndarray) -> bool:
    """Labels are small whole numbers with few gaps. A corner pixel is nearly always 0, or spreads up to 255."""
    values, counts = np.unique(column, return_counts=True)
    is_dense = values[-1] < min(2 * len(values), 200) and np.array_equal(values, np.round(values))
    return bool(is_dense and counts.max() < 0.95 * len(column))
