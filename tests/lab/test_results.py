import base64
import csv
import io
import shutil
import subprocess
import unicodedata
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy import stats

from minidl.lab import plots, report, shifts, tables
from minidl.lab.adaptation import Shift
from minidl.lab.folder import SweepFolder
from minidl.lab.pairing import paired
from minidl.lab.results import Comparison
from minidl.lab.runs import Probe, Run
from minidl.training import Epoch


def run(norm, seed, accuracy, lr=0.1, **more):
    """An accuracy of None stands for a seed that diverged."""
    more = {"model": "<u>cnn", "chance": 0.1, "test_images": 1000} | more
    if accuracy is None:
        return Run(norm, 4, lr, seed, "diverged", "<i>NaN", **more)
    return Run(norm, 4, lr, seed, "ok", "", [Epoch(1, 0.5, 0.9, 0.6, accuracy, 1.0, 0.002)], -0.01, **more)


def of(runs, **options):
    return Comparison(runs, {"model": "<u>cnn", "data": "sample", "epochs": 1}, "compare --norms '<b>'", **options)


def comparison(accuracies, **options):
    return of([run(norm, *each) for norm, seeds in accuracies.items() for each in enumerate(seeds)], **options)


OVERLAPPING = {"a": [0.70, 0.75, 0.80], "b": [0.72, 0.771, 0.819]}


@pytest.mark.parametrize(
    ("accuracies", "baseline", "verdict"),
    [
        (OVERLAPPING, None, "b wins"),
        (OVERLAPPING, "a", "b beats a"),
        (OVERLAPPING | {"c": [0.7, 0.8, 0.9]}, "b", "by 2.0 points [1.6, 2.4]; the seeds do not tell b from c (3.0"),
        ({"a": [0.7, 0.7, 0.79], "b": [0.8, 0.9, 0.8]}, None, "no winner, as the seeds do not tell b from a"),
        ({"a": [0.8] * 3, "b": [0.801] * 3}, None, "no winner"),
        ({"a": [0.8] * 3, "b": [0.8] * 3}, "a", "(0.0 points apart; nor would 50 seeds)"),
        ({"a": [0.1, 0.1, 0.3], "b": [0.1, 0.1, 0.29]}, None, "apart). 4 of the 6 runs ended at chance"),
        ({"a": [0.1], "b": [0.9]}, None, "no winner, as that takes 3 seeds"),
        ({"a": [0.7, 0.7, 0.7], "b": [0.9, None, 0.9]}, None, "no winner"),
        ({"a": [None] * 3, "b": [0.9] * 3}, None, "b wins"),
        ({"a": [0.1] * 3, "b": [0.11] * 3}, None, "no run did better than chance"),
        ({"b": [0.9]}, None, "only b has results"),
        ({"b": [0.9]}, "a", "the baseline, a, has no results"),
        ({"a": [None]}, None, "no run finished"),
    ],
)
def test_verdicts(accuracies, baseline, verdict):
    (sentence,) = comparison(accuracies, baseline=baseline).verdicts()
    assert verdict in sentence


def test_the_interval_is_scipys_paired_one_at_a_shared_level():
    accuracies = {norm: np.random.default_rng(seed).normal(0.8, 0.02, 5) for seed, norm in enumerate("abcd")}
    (found,) = comparison(accuracies, baseline="a").differences().values()
    for norm in "bcd":
        expected = stats.ttest_rel(accuracies[norm], accuracies["a"]).confidence_interval(1 - 0.05 / 3)
        assert (found[norm].low, found[norm].high) == pytest.approx(expected)


def test_the_seeds_that_are_asked_for_would_settle_it():
    needed = paired(dict(enumerate([-0.01, 0.01, 0.03])), dict.fromkeys(range(3), 0), 1, 0).seeds_needed
    assert needed == 34  # what tables of power give for an effect of half a standard deviation


def false_winners(sweeps, seeds, baseline, rates, seed=0):
    """The share of sweeps of three equal norms that name a winner. A run's luck shows in both of its accuracies."""
    rng, count = np.random.default_rng(seed), 0
    for _ in range(sweeps):
        skill = 0.85 + rng.normal(0, 0.01, seeds) + rng.normal(0, 0.004, (3, rates, seeds))
        test, held = rng.binomial(1000, skill) / 1000, rng.binomial(400, skill) / 400
        runs = [
            run("abc"[at[0]], at[2], test[at], 1 + at[1], validation_accuracy=held[at]) for at in np.ndindex(test.shape)
        ]
        (found,) = of(runs, validation=0.1, baseline=baseline).differences().values()
        count += any(each.is_clear for each in found.values())
    return count / sweeps


@pytest.mark.parametrize(("baseline", "rates"), [(None, 1), ("a", 3)])
def test_equal_norms_seldom_have_a_winner(baseline, rates):
    assert 0 < false_winners(300, 3, baseline, rates) < 0.07  # 0.05, and the error of so few sweeps


def test_the_rate_is_chosen_on_validation_data_alone():
    grid = {"a": [(0.5, 0.9), (0.6, 0.7), (0.55, 0.95)], "b": [(0.5, 0.9), (0.6, 0.9), (0.7, 0.8)]}
    runs = [
        run(norm, 0, test, lr, validation_accuracy=held)
        for norm, rates in grid.items()
        for lr, (held, test) in enumerate(rates, start=1)
    ]
    found = of(runs, validation=0.1)
    assert [row[:5] for row in found.table()[1:]] == [
        ["a", "4", "2", "60.00", "70.00"],
        ["b", "4", "3", "70.00", "80.00"],
    ]
    assert found.warnings() == ["At batch size 4, b is best at the highest rate tried. Extend --lrs."]
    assert len(of(runs).table()) == 7 and "--validation" in of(runs).warnings()[0]

    runs += [run("b", 1, None, 3), run("b", 1, 0.9, 2, validation_accuracy=0.6)]
    assert of(runs, validation=0.1).table()[2][2] == "2"  # a seed that diverged counts against its rate


def test_the_table_gives_mean_deviation_range_and_mishaps():
    row = str(comparison({"a": [0.1, 0.5, None, 0.9]})).splitlines()[1]
    assert " ".join(row.split()) == "a 4 0.1 50.00 ± 40.00 10.00 to 90.00 -1.00 2.0 3 (1 diverged, 1 at chance)"


def test_unequal_sizes_are_pointed_out():
    found = of([run("a", 0, 0.5, parameters=272474), run("b", 0, 0.5, parameters=672314)])
    assert "272,474 parameters with a and 672,314 parameters with b" in found.warnings()[0]
    assert "672,314" in found.table()[2]


def test_names_stay_text_in_the_tables():
    names = ["=1+1", "+a", "-a", "@a", "\t=a", '<b>,"é"']
    rows = list(csv.DictReader(io.StringIO(tables.as_csv(comparison({name: [0.5] for name in names})))))
    assert [row["norm"] for row in rows] == ["'=1+1", "'+a", "'-a", "'@a", "'\t=a", '<b>,"é"']
    assert (rows[0]["test_accuracy"], rows[0]["train_eval_gap"]) == ("0.5", "-0.01")
    odd = comparison({r"[a_b|\input{c}&$": [0.5, 0.7]})
    assert r"{[}a\_b\textbar{}\textbackslash{}input\{c\}\&\$ & 4 & 0.1 & 60.00 $\pm$" in tables.as_latex(odd)
    assert r"| \[a\_b\|\\input{c}\&\$ | 4 | 0.1 | 60.00 ±" in tables.as_markdown(odd)


def test_latex_takes_greek_names_and_a_default_table_fits_an_article(tmp_path):
    def latex(*norms):
        seeds = list(enumerate([0.888, 0.895, 0.894]))
        return tables.as_latex(of([run(norm, *each, lr=0.003, parameters=421738) for norm in norms for each in seeds]))

    assert r"$\sigma$Norm-$\Lambda$$\omega$ &" in latex("σNorm-Λω")
    if not shutil.which("pdflatex"):
        pytest.skip("there is no pdflatex on the PATH")
    greek = [letter for letter in map(chr, range(ord("Α"), ord("ω") + 1)) if letter.isalpha()]
    plain = [letter for letter in greek if unicodedata.normalize("NFD", letter) == letter]
    body = rf"\noindent{latex('batch', 'group')}\par\noindent{latex(*plain[:25])}\par\noindent{latex(*plain[25:])}"
    (tmp_path / "page.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}", "utf-8")
    log = subprocess.check_output(["pdflatex", "-halt-on-error", "page.tex"], cwd=tmp_path, stdin=subprocess.DEVNULL)
    assert b"Overfull" not in log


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


def test_a_file_name_that_is_not_utf8_is_drawn():
    figure = plots.by_seed(comparison({"caf\udce9": [0.5]}), "test_accuracy", "accuracy", 100)
    figure.savefig(io.BytesIO(), format="svg")
    assert figure.axes[0].get_yticklabels()[0].get_text() == "café"


def test_names_stay_text_in_the_page_and_its_figures(tmp_path):
    import matplotlib

    names = ["<b>", r"$\nosuchcommand$", "_hidden", "</table><script>"]
    extras = {"losses": [2.0, 1.0], "probes": [Probe(2, ["0", "1"], [1.0, 2.0], [3.0, 4.0], 5.0)]}
    runs = [run(name, seed, accuracy, **extras) for name in names for seed, accuracy in enumerate([0.5, None])]
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # keeps text as text, so that it can be read back
        SweepFolder(tmp_path).write_reports(of(runs, baseline="<b>"))
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert not page.tags & {"b", "i", "u", "script", "link"}
    assert set(names) <= set(page.texts)
    assert len(page.addresses) == len(list(tmp_path.glob("figures/*.pdf"))) == 9
    for address in page.addresses:
        picture = Page(base64.b64decode(address.removeprefix("data:image/svg+xml;base64,")).decode())
        assert set(names) <= set(picture.texts)

    SweepFolder(tmp_path).write_reports(of([replace(runs[1], probes=[])]))
    assert not list(tmp_path.glob("figures/*"))


def test_without_a_baseline_the_table_has_the_difference_from_the_leader():
    headings, behind, leader = comparison(OVERLAPPING).table()
    low, high = stats.ttest_rel(OVERLAPPING["a"], OVERLAPPING["b"]).confidence_interval()
    column = headings.index("less the leader")
    assert (behind[column], leader[column]) == (f"-2.00 [{100 * low:+.2f}, {100 * high:+.2f}]", "")


def test_a_run_that_blows_up_does_not_stretch_the_axis():
    runs = [run("a", 0, 0.9, losses=[2.0, 0.5]), run("a", 0, None, lr=9, losses=[2.0, 1e34])]
    first, second = dict(report.figures(of(runs)))["loss"].axes
    assert first.get_ylim() == second.get_ylim() and 2 < first.get_ylim()[1] < 3


def shifted(accuracies):
    def measured(accuracy):
        return [Shift("<b>", s, "none", accuracy and accuracy - 0.1 * s) for s in (1, 3)]

    return of([run(n, seed, x, shifts=measured(x)) for n, each in accuracies.items() for seed, x in enumerate(each)])


def test_shifts_are_paired_by_seed_and_a_diverged_run_counts_as_chance():
    low, high = stats.ttest_rel(OVERLAPPING["a"], OVERLAPPING["b"]).confidence_interval()
    assert shifts.table(shifted(OVERLAPPING))[1:] == [
        ["<b>", "none", "a", "65.0", "45.0", "55.0", f"-2.00 [{100 * low:+.2f}, {100 * high:+.2f}]"],
        ["<b>", "none", "b", "67.0", "47.0", "57.0", ""],
    ]
    assert shifts.table(shifted({"a": [0.8, None]}))[1][3:5] == ["40.0", "30.0"]


@pytest.mark.slow
@pytest.mark.parametrize("screen", [{"viewport": {"width": 390, "height": 720}, "is_mobile": True}])
def test_a_phone_shows_the_intervals_and_figures_of_its_own_width(page, tmp_path):
    found = shifted(OVERLAPPING)
    SweepFolder(tmp_path).write_reports(replace(found, settings=found.settings | {"limit": 1000}))
    page.goto((tmp_path / "report.html").as_uri())
    assert "1,000 training images" in page.locator("p").first.inner_text()
    boxes = [cell.bounding_box() for cell in page.locator("td", has_text="-2.00 [").all()]
    assert len(boxes) == 2 and all(box["x"] + box["width"] <= 390 for box in boxes)
    assert page.evaluate("Math.max(...[...document.images].map(image => image.naturalWidth / image.width))") < 1.1
