from pathlib import Path

import pytest

import minidl
from minidl import lab, nn
from minidl.cli import main

pytestmark = pytest.mark.usefixtures("plain_kernels")

PLANTED = Path(__file__).with_name("planted.py")
SMALL = (8, 4, 3, 5)
FIRST, SECOND = "first derivative, training", "second derivative, training"

# The check that must fail, and what its message must name.
FAULTS = {
    "DetachedMean": (FIRST, "the input"),
    "DetachedVariance": (FIRST, "the input"),
    "DetachedVarianceInFloat32": (FIRST, "the input"),
    "DetachedMeanOnlyFloat32": (FIRST, "the input"),
    "DetachedWeight": (FIRST, "wrong for weight"),
    "HiddenByZeroGate": (FIRST, "the input"),
    "HiddenByUnitWeight": (FIRST, "the input"),
    "RightOnlyToFirstOrder": (SECOND, "the input"),
    "PlainAttribute": ("checkpoint", "running_mean, running_var"),
    "NonPersistent": ("checkpoint", "running_mean, running_var"),
    "NumpyState": ("checkpoint", "running_mean, running_var"),
    "UnsavedCounter": ("checkpoint", "steps"),
    "UnsavedDraw": ("checkpoint", "jitter"),
    "BufferChangesShape": ("checkpoint", "cannot load"),
    "Cancels": ("large mean", "cancels"),
    "CancelsQuietlyInFloat32": ("large mean", "cancels"),
    "KeepsGraph": ("graph", "through running_var,"),
    "LearnsInEval": ("state in eval", "self.training"),
    "EpsOutsideRoot": ("constant input", "a gradient"),
    "LooseWeight": ("parameters", "gain"),
    "OverwritesInput": ("ordinary input", "overwrites"),
    "LeavesTheTape": ("ordinary input", "not on the tape"),
    "Widens": ("ordinary input", "float64"),
    "Squeezes": ("batch of 1, training", "squeeze"),
    "Explodes": ("ordinary input", "NaN"),
    "Raises": ("takes this input", "KeyError"),
}


def by_check(report):
    return {finding.check: finding for finding in report.findings}


@pytest.mark.parametrize("name", nn.norm_names())
@pytest.mark.slow
def test_every_built_in_norm_passes(name):
    report = lab.check_norm(name)
    assert not report.faults, str(report)
    assert {finding.verdict for finding in report.findings if finding.check.endswith("derivative, eval")} == {"ok"}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_the_first_one_reported(name):
    check, words = FAULTS[name]
    fault = lab.check_norm(f"{PLANTED}:{name}", SMALL).faults[0]
    assert fault.check == check
    assert words in fault.detail


@pytest.mark.parametrize(
    "name", ["Sound", "InFloat32", "OnlyFloat32", "Kinked", "Noisy", "LearnedEps", "RemembersLastMean"]
)
def test_an_unusual_but_sound_norm_passes(name):
    report = lab.check_norm(f"{PLANTED}:{name}", SMALL)
    assert not report.faults, str(report)
    assert by_check(report)[FIRST].verdict == "ok"


def test_a_declared_stop_gradient_is_a_note():
    report = lab.check_norm(f"{PLANTED}:DeclaredStop", SMALL)
    assert not report.faults
    assert by_check(report)[FIRST].verdict == "note"


@pytest.mark.parametrize(
    ("norm", "shift", "scale", "in_training", "gap"),
    [
        ("batch", "whole batch, for each channel", "whole batch, for each channel", "depends on", "batches"),
        ("group:groups=2", "whole batch, for each sample", "whole batch, for each sample", "independent", "output"),
        ("instance", "each sample, for each channel", "each sample, for each channel", "independent", "same output"),
        ("rms", "not invariant in training", "whole batch, for each sample", "independent", "same output"),
    ],
)
def test_properties_are_those_of_the_formula(norm, shift, scale, in_training, gap):
    found = by_check(lab.check_norm(norm, SMALL))
    assert found["shift"].detail.endswith(shift)
    assert found["scale"].detail.endswith(scale)
    assert in_training in found["other samples, training"].detail
    assert "independent" in found["other samples, eval"].detail
    assert found["train/eval gap"].detail.endswith(gap)


def test_batch_norm_refusing_one_row_is_a_property():
    found = by_check(lab.check_norm("batch", (8, 4)))
    assert found["batch of 1, training"].verdict == "property"
    assert found["batch of 1, training"].detail.startswith("refused")
    assert found["batch of 1, eval"].detail == "works"


def test_the_random_state_is_kept():
    minidl.manual_seed(5)
    expected = minidl.rand(2).tolist()
    minidl.manual_seed(5)
    lab.check_norm("batch", SMALL)
    assert minidl.rand(2).tolist() == expected


@pytest.mark.parametrize("shape", [(4,), (1, 4), (4, 0), (10**6, 10**6, 10**6, 10**6)])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(ValueError, match="shape must be"):
        lab.check_norm("batch", shape)


def test_the_command_passes_a_norm_that_takes_only_images(capsys):
    assert main(["check-norm", f"{PLANTED}:Sound"]) == 0
    printed = capsys.readouterr().out
    assert "takes this input" in printed
    assert printed.endswith("No faults.\n")


def test_the_command_fails_for_a_fault(capsys):
    assert main(["check-norm", f"{PLANTED}:DetachedMean"]) == 1
    assert f"Faults: {FIRST}" in capsys.readouterr().out


def test_the_command_names_the_norms_it_knows(capsys):
    assert main(["check-norm", "bacth"]) != 0
    assert "group" in capsys.readouterr().err


def test_a_backward_pass_may_move_a_saved_buffer():
    class Doubling(minidl.autograd.Function):
        @staticmethod
        def forward(ctx, x, seen):
            ctx.save_for_backward(seen)
            return 2 * x

        @staticmethod
        def backward(ctx, dy):
            ctx.saved_tensors[0].add_(1)
            return 2 * dy, None

    class Counting(minidl.nn.Module):
        def __init__(self, shape):
            self.register_buffer("seen", minidl.zeros(()))

        def forward(self, x):
            return Doubling.apply(x, self.seen)

    assert not minidl.lab.check_norm(Counting).faults
