"""The demo's page in a real browser: with a mouse on a desktop, and with a finger on a phone."""

import itertools
import re
from dataclasses import replace

import pytest

from minidl.training import Classifier, load_classifier
from tests.cli.demo_page.digits import STROKES, digit, pixels, png, serve, serving, tight_seven

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

NAMES = ["</script><b>0", "1", "<img src=x onerror=alert(7)>"]
SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 390, "height": 720}, "has_touch": True, "is_mobile": True},
}
ONE, SEVEN = ([(10 * x, 10 * y) for x, y in stroke] for stroke in STROKES[1:])


@pytest.fixture(params=SCREENS)
def screen(request):
    return SCREENS[request.param]


@pytest.fixture(scope="module")
def classifier(run):
    classifier = load_classifier(run)
    classifier.classes[:] = NAMES
    return classifier


@pytest.fixture(scope="module")
def server(classifier):
    with serving(classifier) as server:
        yield server


class User:
    def __init__(self, page, has_touch):
        self.page, self.has_touch = page, has_touch
        self.devtools = page.context.new_cdp_session(page)

    def visit(self, server):
        self.page.goto(server.url)
        expect(self.page.locator("#examples button")).to_have_count(6)

    def press(self, selector):
        (self.page.tap if self.has_touch else self.page.click)(selector)

    def draw(self, points):
        """One quick stroke through points of the pad, whose side is 280."""
        box = self.page.locator("#pad").bounding_box()
        places = [(box["x"] + x * box["width"] / 280, box["y"] + y * box["height"] / 280) for x, y in points]
        if self.has_touch:
            kinds = itertools.chain(["touchStart"], itertools.repeat("touchMove"))
            for kind, (x, y) in zip(kinds, places, strict=False):
                self.devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
            self.devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        else:
            self.page.mouse.move(*places[0])
            self.page.mouse.down()
            for place in places[1:]:
                self.page.mouse.move(*place)
            self.page.mouse.up()

    def upload(self, name, content):
        self.page.set_input_files("#file", {"name": name, "mimeType": "", "buffer": content})

    def sees(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text, timeout=20_000)
        expect(self.page.locator(selector)).to_be_in_viewport(ratio=1)

    def sees_empty_panels(self):
        expect(self.page.locator("#input[src], #gradient[src], #bars *, #layers *")).to_have_count(0)


@pytest.fixture
def user(page, screen):
    return User(page, screen.get("has_touch", False))


def test_a_drawing_and_a_photo_get_answers_and_names_stay_text(server, page, user):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    user.visit(server)
    user.draw(SEVEN)
    user.sees("#answer", f"{NAMES[2]} (")
    expect(page.locator("#bars span[title]")).to_have_text(NAMES)
    expect(page.locator("#layers figcaption")).to_contain_text(["Before", "After", "Before", "After"])

    user.upload("one.png", png(digit(1)))
    user.sees("#answer", "1 (")
    gradient = page.locator("#gradient").get_attribute("src")
    page.select_option("#target", "0")
    expect(page.locator("#gradient")).not_to_have_attribute("src", gradient)
    assert page.locator("b, img[onerror]").count() == 0
    assert all(url.startswith((server.url, "data:")) for url in requests)


def test_a_test_image_is_marked_and_its_true_class_stands_beside_the_answer(server, page, user):
    user.visit(server)
    marked = page.locator("#examples [aria-pressed=true]")
    for label in (2, 0):
        user.press(f"#examples button >> nth={label}")
        user.sees("#answer", f"{NAMES[label]} (")
        user.sees("#truth", f"True class: {NAMES[label]}")
        expect(marked).to_have_attribute("title", NAMES[label])
        expect(marked).not_to_have_css("box-shadow", "none")
    user.draw(ONE)
    expect(marked).to_have_count(0)
    expect(page.locator("#truth")).to_be_empty()


def test_a_seven_keeps_a_bar_that_lies_along_the_edge(server, page, user):
    user.visit(server)
    for give in (lambda: user.draw([(x, y - 76) for x, y in SEVEN]), lambda: user.upload("7.png", png(tight_seven()))):
        give()
        user.sees("#answer", f"{NAMES[2]} (")
        assert (pixels(page.locator("#input").get_attribute("src"))[..., 0] > 128).sum(1).max() >= 10


def test_a_restart_with_another_run_is_taken_up(classifier, page, user):
    with serving(classifier) as first:
        user.visit(first)
        page.select_option("#target", "2")
        page.locator("#pad").scroll_into_view_if_needed()
    settings = replace(classifier.settings, norm="rms")
    other = Classifier.untrained(settings, classifier.inputs, ["a", "b", "c", "d"])
    other.model[-1].bias.data[3] = 100
    with serving(other, port=first.server_address[1]):
        user.draw(SEVEN)
        user.sees("#answer", "d (100.0%)")
        expect(page.locator("#bars span[title]")).to_have_text(other.classes)
        expect(page.locator("#target option")).to_have_text(["the likeliest class", *other.classes])
        expect(page.locator("#title")).to_have_text(settings.title)


def test_a_stopped_demo_names_the_command_that_brings_it_back(classifier, page, user):
    with serving(classifier) as first:
        user.visit(first)
    user.draw(SEVEN)
    user.sees("#problem", "minidl demo RUN --port")
    (port,) = re.findall(r"--port (\d+)", page.inner_text("#problem"))
    with serving(classifier, port=int(port)):
        user.sees("#answer", f"{NAMES[2]} (")
        expect(page.locator("#problem")).to_be_empty()


def test_the_pad_its_buttons_and_the_answer_are_in_view_together(server, page, user):
    user.visit(server)
    user.draw(ONE)
    user.sees("#answer", "1 (")
    for selector in ("#pad", "#clear", "#open", "#examples button >> nth=0"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)
        page.locator(selector).click(trial=True)  # which fails if something covers it
    assert page.evaluate("[scrollY, document.documentElement.scrollWidth]") == [0, page.viewport_size["width"]]
    if user.has_touch:
        boxes = [each.bounding_box() for each in page.locator("button, select, label").all()]
        assert min(min(box["width"], box["height"]) for box in boxes) >= 44


def test_clear_works_just_after_a_flick(server, page, user):
    user.visit(server)
    for _ in range(3):
        user.draw([(140, y) for y in range(270, 0, -50)])
        page.wait_for_timeout(100)
        user.press("#clear")
        expect(page.locator("#answer")).to_be_empty()
        assert not pixels(page.evaluate("pad.toDataURL()")).any()


def test_no_old_answer_stands_while_the_server_is_suspended(classifier, page, user):
    with serving(classifier) as server:
        user.visit(server)
        user.draw(ONE)
        user.sees("#answer", "1 (")
        server.shutdown()  # its port stays open, and requests wait there
        user.draw(ONE)
        user.sees("#answer", "Waiting")
        user.sees_empty_panels()
        user.press("#clear")
        expect(page.locator("#answer")).to_be_empty()
        user.draw(SEVEN)
        assert "Waiting" in page.inner_text("#answer")
        serve(server)
        user.sees("#answer", f"{NAMES[2]} (")

        server.shutdown()
        user.press("#clear")
        user.sees_empty_panels()


def test_without_norms_the_layers_with_weights_are_shown(classifier, page, user):
    plain = Classifier.untrained(replace(classifier.settings, model="cnn", norm="none"), classifier.inputs, list("012"))
    with serving(plain) as server:
        user.visit(server)
        user.draw(ONE)
        expect(page.locator("#layers h3")).to_contain_text(["Conv2d", "Conv2d", "Linear"])
        expect(page.locator("#layers")).not_to_contain_text("Identity")


def test_a_file_that_is_no_image_is_named(server, page, user):
    user.visit(server)
    for name, content in [("<b>notes & more.txt", b"BMI 21"), ("page.html", b"<html>"), ("empty", b"")]:
        user.upload(name, content)
        user.sees("#problem", f"{name} is not an image")
    user.upload("cut.png", png(digit(0))[:60])
    user.sees("#problem", "cut.png is damaged")
    script = "() => { const data = new DataTransfer(); data.items.add(new File(['no'], 'a.csv')); return data }"
    page.dispatch_event("#pad", "drop", {"dataTransfer": page.evaluate_handle(script)})
    user.sees("#problem", "a.csv is not an image")
