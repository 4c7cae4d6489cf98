import pytest

from minidl.backend import seam
from minidl.fast.compiler import fused, notes, plans


@pytest.fixture
def compiled_traces(monkeypatch):
    """Has even tiny tensors compiled at once, on three threads. Gives the plans that have run on real arrays."""
    if reason := seam.why_not_fast("cpu"):
        pytest.skip(reason)
    from minidl.fast.cpu.planned import recording

    def execute(self, tensors, execute=fused.Fused.execute):
        if recording.get(None) is None:
            ran.append(self)
        execute(self, tensors)

    ran = []
    monkeypatch.setattr(fused.Fused, "execute", execute)
    monkeypatch.setattr(plans, "SMALL", 1)
    monkeypatch.setattr(notes._tree, "root", notes.Note())
    monkeypatch.setattr("minidl.backend.threads._chosen", 3)
    monkeypatch.setattr("minidl.fast.cpu.team._WORK_FOR_A_THREAD", 100)
    return ran
