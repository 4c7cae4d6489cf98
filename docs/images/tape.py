"""Makes tape.png and tape-page.png from the code in teaching.md. The second needs Playwright and Chromium."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

HERE = Path(__file__).resolve().parent
blocks = re.findall(r"```python\n(.*?)```", (HERE.parent / "teaching.md").read_text("utf-8"), re.DOTALL)

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), sync_playwright() as driver:
    exec(compile("\n".join(blocks[:2]), "example.py", "exec"), {})
    shutil.copy("tape.png", HERE)
    browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    page.goto(Path("batch_norm.html").resolve().as_uri())
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    page.screenshot(path=HERE / "tape-page.png")
