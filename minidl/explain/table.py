"""Rows of text, for a terminal or a notebook."""

import html
from collections.abc import Sequence


class Table:
    """Prints as aligned text, and shows as HTML in a notebook. A column with nothing in it is left out."""

    def __init__(self, header: Sequence[str], rows: Sequence[Sequence[str]], footer: str = "") -> None:
        used = [i for i in range(len(header)) if not rows or any(row[i] for row in rows)]
        self._rows = [[printable(row[i]) for i in used] for row in [header, *rows]]
        self._footer = footer

    def __repr__(self) -> str:
        rule = ["-" * max(map(len, column)) for column in zip(*self._rows, strict=True)]
        return "\n".join([*aligned([self._rows[0], rule, *self._rows[1:]]), self._footer]).rstrip()

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            style = "text-align: left; white-space: pre; padding: 2px 8px"
            return f"<tr>{''.join(f'<{tag} style={style!r}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        lines = "\n".join([line("th", self._rows[0]), *(line("td", row) for row in self._rows[1:])])
        footer = f"\n<p>{html.escape(self._footer)}</p>" if self._footer else ""
        # The classes keep a notebook from reading $...$ in a name as mathematics.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore" style="font-family: monospace">\n{lines}\n</table>{footer}'
        )


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Each row as a line, with the columns below each other."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def printable(text: str) -> str:
    """The text on one line, with control characters spelled out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
