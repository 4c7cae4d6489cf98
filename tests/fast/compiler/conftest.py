import pytest

from minidl.backend import seam
from minidl.fast.compiler import plans, region, tracer


@pytest.fixture
def regions(monkeypatch):
    """Makes even tiny tensors go through generated loops, on three threads. Gives the regions that have run."""
    if reason := seam.why_not_fast("cpu"):
        pytest.skip(reason)
    ran, execute = [], region.Region.execute
    monkeypatch.setattr(region.Region, "execute", lambda self, *args: (ran.append(self), execute(self, *args)))
    monkeypatch.setattr(plans, "WORTH_A_LOOP", 1)
    monkeypatch.setattr(tracer, "_plans", tracer._Recent(256))
    monkeypatch.setattr("minidl.backend.threads._chosen", 3)
    monkeypatch.setattr("minidl.fast.cpu.team._WORK_FOR_A_THREAD", 100)
    return ran
