import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_excerpts_in_the_internals_page_are_the_real_code():
    excerpts = re.findall(r"```py\n(.*?)\n(.*?)```", (ROOT / "docs" / "internals.md").read_text("utf-8"), re.DOTALL)
    assert excerpts
    for heading, excerpt in excerpts:
        source = (ROOT / heading.removeprefix("# ")).read_text("utf-8")
        assert any(textwrap.indent(excerpt, " " * depth) in source for depth in (0, 4, 8)), excerpt
