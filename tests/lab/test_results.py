import base64
import csv
import io
from html.parser import HTMLParser

import pytest

from minidl.lab.report import as_html
from minidl.lab.results import Comparison, Run, as_csv
from minidl.training import Epoch


def comparison(accuracies, lrs=(0.1,)):
    """None stands for a seed that diverged."""
    runs = [
        Run(norm, 4, lr, seed, "diverged", "<i>NaN")
        if accuracy is None
        else Run(norm, 4, lr, seed, "ok", "", [Epoch(1, 0.5, 0.9, 0.6, accuracy, 1.0, 0.002)], -0.01)
        for lr in lrs
        for norm, seeds in accuracies.items()
        for seed, accuracy in enumerate(seeds)
    ]
    return Comparison(runs, {"model": "<u>cnn", "data": "sample", "epochs": 1}, "minidl compare --norms '<b>'")


@pytest.mark.parametrize(
    ("accuracies", "verdict"),
    [
        ({"a": [0.7, 0.7, 0.79], "b": [0.8, 0.9, 0.9]}, "b wins"),
        ({"a": [0.7, 0.7, 0.81], "b": [0.8, 0.9, 0.9]}, "no winner, as the seeds of b overlap those of a"),
        ({"a": [0.7, 0.7, 0.8], "b": [0.8, 0.9, 0.9]}, "no winner"),
        ({"a": [0.8, 0.8, 0.8], "b": [0.9, 0.9, 0.9], "c": [0.1, 0.1, 0.95]}, "overlap those of c"),
        ({"a": [0.1], "b": [0.9]}, "no winner, as that takes 3 seeds"),
        ({"a": [0.7, 0.7, 0.7], "b": [0.9, None, 0.9]}, "no winner, as b leads but not all"),
        ({"a": [0.7, None, 0.7], "b": [0.9, 0.9, 0.9]}, "b wins"),
        ({"a": [None], "b": [0.9]}, "only b has results"),
        ({"a": [None]}, "no run finished"),
    ],
)
def test_a_winner_must_be_clear_of_every_other_seed(accuracies, verdict):
    (sentence,) = comparison(accuracies).verdicts()
    assert verdict in sentence


def test_the_table_gives_mean_deviation_and_range():
    row = str(comparison({"a": [0.8, 0.9, None, 0.7]})).splitlines()[1]
    assert " ".join(row.split()) == "a 4 0.1 80.00 ± 10.00 70.00 to 90.00 -1.00 2.0 3 (1 diverged)"


def test_names_stay_text_in_the_csv():
    names = ["=1+1", "+a", "-a", "@a", "\t=a", '<b>,"é"']
    rows = list(csv.DictReader(io.StringIO(as_csv(comparison({name: [0.5] for name in names})))))
    assert [row["norm"] for row in rows] == ["'=1+1", "'+a", "'-a", "'@a", "'\t=a", '<b>,"é"']
    assert (rows[0]["test_accuracy"], rows[0]["train_eval_gap"]) == ("0.5", "-0.01")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_in_the_page_and_its_plots():
    import matplotlib

    names = ["<b>", "=1+1", r"$\nosuchcommand$", "_hidden", "</table><script>"]
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # keeps text as text, so that it can be read back
        page = Page(as_html(comparison({name: [0.5, None] for name in names}, lrs=(0.1, 1))))
    assert not page.tags & {"b", "i", "u", "script", "link"}
    assert set(names) <= set(page.texts)
    assert len(page.addresses) == 6
    for address in page.addresses:
        picture = Page(base64.b64decode(address.removeprefix("data:image/svg+xml;base64,")).decode())
        assert set(names) <= set(picture.texts)
