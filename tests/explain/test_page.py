"""The backward pass as a page, in a real browser at 1280x720."""

import itertools

import pytest

import minidl
from tests.explain.lectures import batch_norm, named, two_two_one
from tests.explain.test_pictures import NAMES, workload

_READ = """() => {
  const shown = (selector) => [...document.querySelectorAll(selector)].filter(
    (each) => getComputedStyle(each).visibility === "visible");
  const place = (each) => ["left", "top", "right", "bottom"].map((side) => each.getBoundingClientRect()[side]);
  return {
    texts: shown("svg text").map((each) => [each.textContent, ...place(each)]),
    frames: shown(".frame").map(place),
    marked: shown(".frame.now").map(place),
    panel: place(shown("section")[0]),
    lines: shown("section h2, section p").map((each) => each.textContent.replace(/\\s+/g, " ")),
    font: document.querySelector("svg").getScreenCTM().a * parseFloat(getComputedStyle(shown("text")[0]).fontSize),
  };
}"""


def inside(inner, outer):
    return all(a >= b - 1 for a, b in zip((*inner[:2], *outer[2:]), (*outer[:2], *inner[2:]), strict=True))


def overlap(a, b):
    return min(a[2], b[2]) - max(a[0], b[0]) > 2 and min(a[3], b[3]) - max(a[1], b[1]) > 2


def step_through(page, tape, path):
    """Each step's formulas and the text in each box, once it is clear that all can be read."""
    tape.page(path)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    views, steps = [], []
    for _ in range(page.locator("section").count()):
        views.append(view := page.evaluate(_READ))
        page.keyboard.press("ArrowRight")
        places = [place for _, *place in view["texts"]]
        assert view["font"] >= (16 if len(views) > 1 else 8.9) and inside(view["panel"], (0, 0, 1280, 720))
        assert not any(overlap(a, b) for a, b in itertools.combinations(places, 2))
        assert all(inside(place, box) or not overlap(place, box) for place in places for box in view["frames"])
        boxes = [[" ".join(text.split()) for text, *at in view["texts"] if inside(at, box)] for box in view["frames"]]
        steps.append((view["lines"], {box[0].split()[0]: box for box in boxes if box}))
        if len(views) > 1:
            (marked,), panel = view["marked"], view["panel"]
            assert boxes[view["frames"].index(marked)][0].split()[0] == view["lines"][0].split()[0]
            assert inside(marked, (0, 0, 1280, panel[1])) and panel[0] <= (marked[0] + marked[2]) / 2 <= panel[2]
    assert page.evaluate(_READ) == views[-1]
    page.keyboard.press("ArrowLeft")
    assert page.evaluate(_READ)["lines"] == views[-2]["lines"]
    page.keyboard.press("Home")
    assert page.evaluate(_READ)["lines"] == views[0]["lines"]
    assert requests == [path.as_uri()]
    return steps


def test_stepping_through_a_2_2_1_network(page, tmp_path):
    steps = step_through(page, two_two_one(), tmp_path / "page.html")
    assert [lines[1:] for lines, _ in steps[1:]] == [
        ["dL/dt7 = 2 · dL/dloss · (t7 - y) = 2 × 1 × (-3.5 - 1) = -9"],
        [
            "dL/d(2.weight) = dL/dt7 @ t4 = -9 @ 0 4 = 0 -36",
            "dL/dt4 = dL/dt7 @ 2.weight = -9 @ 3 -1 = -27 9",
            "dL/d(2.bias) = dL/dt7 = -9",
        ],
        ["dL/dt3 = dL/dt4 · (t4 > 0) = -27 9 × (0 4 > 0) = 0 9"],
        ["dL/d(0.weight) = (dL/dt3).T @ x = 0 9.T @ 1 2 = 0 0 9 18", "dL/d(0.bias) = dL/dt3 = 0 9"],
    ]
    assert steps[3][1]["0.weight"] == ["0.weight", "1 -1", "2 0.5"]
    assert steps[4][1]["0.weight"] == ["0.weight", "1 -1", "2 0.5", "0 0", "9 18"]


def test_stepping_through_batch_norm(page, tmp_path):
    steps = step_through(page, batch_norm(), tmp_path / "page.html")
    assert [[line.split(" = ")[-3] for line in lines[1:]] for lines, _ in steps[3:]] == [
        [
            "dL/dx += dL/dt1 · (var + eps)^-0.5",
            "dL/dmean += -sum(dL/dt1 · (var + eps)^-0.5, 0)",
            "sum(dL/dt1 · (x - mean), 0) · (-0.5) · (var + eps)^-1.5",
        ],
        ["dL/dx += (dL/dvar) / 4 · 2 · (x - mean)", "dL/dmean += -sum((dL/dvar) / 4 · 2 · (x - mean), 0)"],
        ["dL/dx += broadcast((dL/dmean) / 4, 0)"],
    ]
    shown = [boxes["x"][5:6] for _, boxes in steps[2:]]
    assert shown == [[], ["-0.143 -0.0618"], ["-0.0382 -0.123"], ["0.0286 -0.0671"]]


def test_a_cnn_is_legible_and_its_loss_and_pool_have_formulas(page, tmp_path):
    text = " ".join(line for lines, _ in step_through(page, workload("cnn"), tmp_path / "page.html") for line in lines)
    assert "- one_hot(" in text and "· is_max(" in text


@pytest.mark.parametrize("screen", [{"viewport": {"width": 390, "height": 500}, "has_touch": True, "is_mobile": True}])
def test_on_a_phone_the_buttons_are_large_and_each_step_starts_at_its_top(page):
    page.set_content(batch_norm().page().html)
    for label in ["Next step"] * 4 + ["Previous step"]:
        page.evaluate("document.querySelector('section:not(.hidden)').scrollTo(0, 999)")
        (button := page.get_by_label(label)).tap()
        heading, panel = (page.locator(f"section:not(.hidden){part}").bounding_box() for part in (" h2", ""))
        assert button.bounding_box()["height"] >= 44 and 0 < panel["y"] < heading["y"]


def test_in_a_notebook_the_buttons_and_keys_work_and_names_stay_text(page):
    names = [*NAMES, "</script><img src=x onerror=alert(1)>$steps"]
    with minidl.Tape() as tape:
        a, b, c, d = (named(name, 2.0, requires_grad=True) for name in names)
        (a * b + c * d).backward()
    page.set_content(tape.page()._repr_html_())
    frame = page.frame_locator("iframe")
    frame.get_by_label("Next step").click()
    frame.get_by_text("step 1 of 3").wait_for(timeout=10_000)
    frame.locator("body").press("ArrowRight")
    frame.get_by_text("step 2 of 3").wait_for(timeout=10_000)
    assert set(names) <= set(frame.locator("svg text").all_text_contents())
    assert frame.locator("img").count() == 0


def test_a_page_needs_a_backward_pass():
    with minidl.Tape() as tape:
        named("x", 1.0, requires_grad=True).exp()
    with pytest.raises(ValueError, match=r"call loss\.backward\(\) first"):
        tape.page()
