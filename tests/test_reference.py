import subprocess
import sys
from pathlib import Path

import pytest


def test_the_reference_has_the_docstring_of_a_name_that_a_module_only_gathers(tmp_path):
    pytest.importorskip("pdoc")
    script = Path(__file__).parent.parent / "docs" / "reference.py"
    subprocess.run([sys.executable, script, tmp_path, "minidl.layers.functional"], check=True, capture_output=True)
    page = (tmp_path / "minidl" / "layers" / "functional.html").read_text("utf-8")
    section = page.partition('<section id="linear">')[2].partition("</section>")[0]
    assert "<p>input @ weight.T + bias" in section
