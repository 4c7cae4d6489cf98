"""A comparison's tables as CSV, Markdown and LaTeX. In each of them, a name stays text."""

import csv
import io
import re
from typing import Any

from minidl.explain.table import printable
from minidl.lab.results import Comparison
from minidl.lab.runs import COLUMNS

_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)


def as_csv(comparison: Comparison) -> str:
    """A row a run. Accuracies are from 0 to 1."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(COLUMNS)
    writer.writerows(map(_never_a_formula, record.values()) for record in comparison.records())
    return text.getvalue()


def _never_a_formula(cell: Any) -> Any:
    """A spreadsheet computes text that starts with one of these signs, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def as_markdown(comparison: Comparison) -> str:
    rows = [[re.sub(r"[\\`*_\[\]<>|~$&]", r"\\\g<0>", printable(cell)) for cell in row] for row in comparison.table()]
    return "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def as_latex(comparison: Comparison) -> str:
    """A `tabular` that needs no package."""
    table = comparison.table()
    head, *body = (" & ".join(printable(cell).translate(_LATEX) for cell in row) + r" \\" for row in table)
    begin = rf"\begin{{tabular}}{{{''.join('l' if name in ('model', 'norm') else 'r' for name in table[0])}}}"
    return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])
