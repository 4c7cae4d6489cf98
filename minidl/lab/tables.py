"""A comparison's tables as CSV, Markdown and LaTeX. In each of them, a name stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from minidl.explain.table import printable
from minidl.lab.results import Comparison
from minidl.lab.runs import COLUMNS

# pdfLaTeX has Greek letters in formulas only, and none that look like Latin ones.
_SMALL_GREEK = r"""\alpha \beta \gamma \delta \varepsilon \zeta \eta \theta \iota \kappa \lambda \mu \nu \xi o \pi \rho
    \varsigma \sigma \tau \upsilon \varphi \chi \psi \omega \epsilon \phi"""
_CAPITAL_GREEK = r"A B \Gamma \Delta E Z H \Theta I K \Lambda M N \Xi O \Pi P \Sigma T \Upsilon \Phi X \Psi \Omega"
_GREEK = zip(
    "αβγδεζηθικλμνξοπρςστυφχψωϵϕΑΒΓΔΕΖΗΘΙΚΛΜΝΞΟΠΡΣΤΥΦΧΨΩ", f"{_SMALL_GREEK} {_CAPITAL_GREEK}".split(), strict=True
)
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    | {letter: f"${name}$" for letter, name in _GREEK}
)


def as_csv(comparison: Comparison) -> str:
    """A row a run. Accuracies are from 0 to 1."""
    return rows_as_csv(COLUMNS, comparison.records())


def rows_as_csv(columns: Sequence[str], records: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows(map(_never_a_formula, record.values()) for record in records)
    return text.getvalue()


def _never_a_formula(cell: Any) -> Any:
    """A spreadsheet computes text that starts with one of these signs, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def as_markdown(comparison: Comparison) -> str:
    rows = [[re.sub(r"[\\`*_\[\]<>|~$&]", r"\\\g<0>", printable(cell)) for cell in row] for row in comparison.table()]
    return "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def as_latex(comparison: Comparison) -> str:
    """A `tabular` that needs no package, set small enough for the usual columns to fit the text of an `article`."""
    table = comparison.table()
    head, *body = (" & ".join(printable(cell).translate(_LATEX) for cell in row) + r" \\" for row in table)
    begin = rf"\begin{{tabular}}{{{''.join('l' if name in ('model', 'norm') else 'r' for name in table[0])}}}"
    small = r"{\footnotesize\setlength{\tabcolsep}{3pt}%"
    return "\n".join([small, begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}}", ""])
