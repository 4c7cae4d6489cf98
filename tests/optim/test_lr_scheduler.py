"""Schedules give PyTorch's rates, also when resumed."""

import copy
import io

import pytest

import minidl
from minidl.compat.torch_names import saving
from tests.oracle import from_pytorch

SCHEDULES = [
    "StepLR(o, 3, 0.5)",
    "MultiStepLR(o, [0, 2, 7, 7])",
    "ExponentialLR(o, 0.9)",
    "LinearLR(o, 0.1, 0.8, 7)",
    "LambdaLR(o, [lambda t: 1 / (t + 1), lambda t: t])",
    "CosineAnnealingLR(o, 4, 0.01)",
    "CosineAnnealingLR(o, 12)",
    "OneCycleLR(o, [1, 2], 12)",
    "OneCycleLR(o, 1, epochs=3, steps_per_epoch=4, anneal_strategy='linear', pct_start=0.5)",
    "SequentialLR(o, [LinearLR(o, 0.1, total_iters=3), CosineAnnealingLR(o, 9)], [3])",
    "StepLR(o, 2), ExponentialLR(o, 0.9)",
]


def build(library, spelling, optimizer_state=None):
    first, second = (library.zeros(1, requires_grad=True) for _ in range(2))
    optimizer = library.optim.SGD([{"params": [first]}, {"params": [second], "lr": 0.5}], lr=0.1, momentum=0.9)
    if optimizer_state:
        optimizer.load_state_dict(optimizer_state)
    return eval(f"[o, {spelling}]", vars(library.optim.lr_scheduler) | {"o": optimizer})


def follow(parts, steps):
    seen = []
    for _ in range(steps):
        seen += [*parts[-1].get_last_lr(), *(g[name] for g in parts[0].param_groups for name in ("lr", "momentum"))]
        for part in parts:
            part.step()
    return seen


@pytest.mark.parametrize("spelling", SCHEDULES)
def test_rates_match_pytorch_across_a_checkpoint(spelling):
    (expected,) = from_pytorch(spelling, lambda torch: [follow(build(torch, spelling), 11)])
    before, after, file = build(minidl, spelling), build(minidl, spelling), io.BytesIO()
    seen = follow(before, 5)
    minidl.save([part.state_dict() for part in before], file)
    for part, state in zip(after, minidl.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    assert seen + follow(after, 6) == pytest.approx(expected, rel=1e-9, abs=1e-15)


@pytest.mark.parametrize("spelling", SCHEDULES[:7])
def test_resuming_by_last_epoch_matches_pytorch(spelling):
    def resumed(library):
        parts = build(library, spelling)
        follow(parts, 5)
        return follow(build(library, f"{spelling[:-1]}, last_epoch=4)", parts[0].state_dict()), 6)

    assert resumed(minidl) == pytest.approx(resumed(pytest.importorskip("torch")), rel=1e-9, abs=1e-15)


@pytest.mark.parametrize(
    "options",
    [
        "patience=1",
        "'max', 0.5, 0, 0.1, cooldown=1, min_lr=0.06",
        "'min', 0.5, 0, 1.5, 'abs', 0, [0.03, 0.01], 0.05",
    ],
)
def test_plateaus_match_pytorch(options):
    def rates(library):
        _, scheduler = build(library, f"ReduceLROnPlateau(o, {options})")
        return [scheduler.step(metric) or scheduler.get_last_lr() for metric in (3, 2, 2, 3.1, 4, 1, 1, 1, 1, 5, 0)]

    assert rates(minidl) == rates(pytest.importorskip("torch"))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="total_steps"):
        follow(build(minidl, "OneCycleLR(o, 1, 3)"), 5)
    with pytest.raises(ValueError, match="state_dict"):
        build(minidl, "StepLR(o, 3, last_epoch=4)")
    _, steps, cosine = build(minidl, "StepLR(o, 3), CosineAnnealingLR(o, 3)")
    with pytest.raises(ValueError, match="not from a StepLR"):
        steps.load_state_dict(cosine.state_dict())


def saved_after(spelling, steps):
    parts = build(minidl, spelling)
    follow(parts, steps)
    return copy.deepcopy([part.state_dict() for part in parts]), follow(parts, 5)


@pytest.mark.parametrize("steps", [2, 3, 6])
@pytest.mark.parametrize("way", ["optimizer before building", "optimizer last", "schedules alone"])
@pytest.mark.parametrize("spelling", SCHEDULES)
def test_every_order_of_loading_gives_the_unbroken_rates(spelling, way, steps):
    (optimizer_state, *states), expected = saved_after(spelling, steps)
    parts = build(minidl, spelling, optimizer_state if way == "optimizer before building" else None)
    for scheduler, state in zip(parts[1:], states, strict=True):
        scheduler.load_state_dict(state)
    if way == "optimizer last":
        parts[0].load_state_dict(optimizer_state)
    assert follow(parts, 5) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("steps", [2, 3, 6])
@pytest.mark.parametrize("behind", [0, 1], ids=["saved after the scheduler's step", "saved before it"])
@pytest.mark.parametrize("spelling", SCHEDULES[:7])
def test_last_epoch_gives_the_unbroken_rates(spelling, behind, steps):
    optimizer_state = saved_after(spelling, steps - behind)[0][0]
    parts = build(minidl, f"{spelling[:-1]}, last_epoch={steps - 1})", optimizer_state)
    assert follow(parts, 5) == pytest.approx(saved_after(spelling, steps)[1], rel=1e-9)


def test_a_schedule_that_would_start_again_from_a_loaded_rate_says_so():
    (optimizer_state, _), _ = saved_after("CosineAnnealingLR(o, 12)", 6)
    with pytest.warns(UserWarning, match="load the scheduler's state_dict too"):
        follow(build(minidl, "CosineAnnealingLR(o, 12)", optimizer_state), 1)


def test_a_rate_set_by_hand_between_the_two_loads_stays():
    (optimizer_state, state), _ = saved_after("StepLR(o, 3)", 4)
    optimizer, scheduler = build(minidl, "StepLR(o, 3)")
    optimizer.load_state_dict(optimizer_state)
    optimizer.param_groups[0]["lr"] = 7
    scheduler.load_state_dict(state)
    assert optimizer.param_groups[0]["lr"] == 7


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("metric", [-2.0, 0.0, 2.0])
def test_a_flat_metric_of_any_sign_is_a_plateau(mode, metric):
    _, scheduler = build(minidl, f"ReduceLROnPlateau(o, {mode!r}, patience=1)")
    for _ in range(3):
        scheduler.step(metric)
    assert scheduler.get_last_lr() == pytest.approx([0.01, 0.05])


@pytest.mark.parametrize(
    ("spelling", "rate"),
    [
        ("LambdaLR(o, lambda t: 0.5**t)", 1.0),
        ("CosineAnnealingLR(o, 1)", 4.0),
        ("SequentialLR(o, [LinearLR(o), LambdaLR(o, lambda t: 0.25)], [1])", 1.0),
        ("LambdaLR(o, [abs, float])", None),
        ("OneCycleLR(o, 1, 9)", None),
    ],
)
def test_a_group_added_later_is_scheduled_or_refused(spelling, rate):
    optimizer, scheduler = build(minidl, spelling)
    optimizer.add_param_group({"params": [minidl.zeros(1, requires_grad=True)], "lr": 4.0})
    if rate is None:
        with pytest.raises(ValueError, match="Add the group first"):
            scheduler.step()
        assert scheduler.last_epoch == 0
    else:
        assert follow([optimizer, scheduler], 2) and optimizer.param_groups[2]["lr"] == pytest.approx(rate)


@pytest.mark.parametrize(
    ("name", "setting", "changes", "rate"),
    [
        ("MultiStepLR", [1, 1], {"milestones": {1: 2}}, 0.01),
        ("LambdaLR", lambda t: 0.5**t, {"lr_lambdas": [None]}, 0.5),
    ],
)
def test_a_state_in_pytorchs_form_goes_on(name, setting, changes, rate):
    optimizer = minidl.optim.SGD([minidl.ones(1, requires_grad=True)], lr=1)
    schedule = getattr(minidl.optim.lr_scheduler, name)(optimizer, setting)
    schedule.load_state_dict(schedule.state_dict() | changes)
    schedule.step()
    assert schedule.get_last_lr() == pytest.approx([rate])


PLATEAU = "ReduceLROnPlateau(o, patience=1, threshold=2, threshold_mode='abs', min_lr=[0.002, 0.01])"


@pytest.mark.parametrize("is_from_pytorch", [True, False])
@pytest.mark.parametrize("steps", [2, 5])
@pytest.mark.parametrize("spelling", [*SCHEDULES, PLATEAU])
@pytest.mark.filterwarnings("ignore:Detected call")
def test_a_run_goes_on_in_the_other_library(spelling, steps, is_from_pytorch):
    torch = pytest.importorskip("torch")

    def rates(parts, steps):
        if spelling != PLATEAU:
            return follow(parts, steps)
        return [lr for metric in range(steps) for lr in parts[1].step(-metric / 9) or parts[1].get_last_lr()]

    first, second = (torch, minidl) if is_from_pytorch else (minidl, torch)
    before, after, file = build(first, spelling), build(second, spelling), io.BytesIO()
    rates(before, steps)
    (torch if is_from_pytorch else saving).save([part.state_dict() for part in before], file)
    for part, state in zip(after, second.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    assert rates(after, 6) == pytest.approx(rates(before, 6), rel=1e-9, abs=1e-15)


@pytest.mark.parametrize("theirs", ["OneCycleLR(o, 2, 12)", "OneCycleLR(o, 1, 12, three_phase=True)"])
def test_another_cycle_from_pytorch_is_refused(theirs):
    (_, ours), (_, theirs) = build(minidl, "OneCycleLR(o, 1, 12)"), build(pytest.importorskip("torch"), theirs)
    with pytest.raises(ValueError, match="settings of the saved one"):
        ours.load_state_dict(theirs.state_dict())


def test_the_numbers_that_a_factor_keeps_are_saved():
    class Halving:
        factor = 2.0

        def __call__(self, _):
            self.factor /= 2
            return self.factor

    before, after = (minidl.optim.lr_scheduler.LambdaLR(build(minidl, "")[0], Halving()) for _ in range(2))
    before.step()
    after.load_state_dict(before.state_dict())
    assert after.lr_lambdas[0].factor == before.lr_lambdas[0].factor == 1 / 8
