"""Schedules give PyTorch's rates, also when resumed."""

import io

import pytest

import minidl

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
    expected = follow(build(pytest.importorskip("torch"), spelling), 11)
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


@pytest.mark.parametrize("options", ["patience=1", "'max', 0.5, 0, 0.1, cooldown=1, min_lr=0.06"])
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
