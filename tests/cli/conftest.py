import pytest

from minidl.backend.seam import reference_kernels
from minidl.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run a command in a temporary folder, check its exit status, and return all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        with reference_kernels():
            got = main([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert got == status, printed
        return printed

    return run


@pytest.fixture
def no_curves(monkeypatch):
    """Drawing takes longer than these small runs."""
    monkeypatch.setattr("minidl.training.plots.curves_png", lambda *_: b"")
