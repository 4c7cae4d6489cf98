from dataclasses import replace

import numpy as np
import pytest

import minidl
from benchmarks import workloads
from minidl import nn
from minidl.backend.seam import reference_kernels
from minidl.data import ImageData, Split
from minidl.training import Diverged, Settings, Trainer, train
from minidl.training.batches import Inputs, batch_sizes, limited
from tests.fast.cuda.strict_cupy import Graph
from tests.training.jobs import stripes

SMALL = Settings(model="mlp", epochs=2, batch_size=8)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_it_learns_on_each_device(device, dtype):
    trainer = train(replace(SMALL, device=device, dtype=dtype, flip=True, epochs=4), stripes(44))
    assert [record.epoch for record in trainer.history] == [1, 2, 3, 4]
    assert trainer.history[-1].test_accuracy == 1
    assert trainer.history[-1].train_loss < trainer.history[0].train_loss / 3
    assert all(p.device == device and p.dtype == np.float32 for p in trainer.model.parameters())


def test_capture_changes_nothing(device):
    runs = [train(replace(SMALL, device=device, capture=on), stripes(44)) for on in (True, False)]
    for captured, plain in zip(*(run.model.state_dict().values() for run in runs), strict=True):
        np.testing.assert_allclose(captured.cpu().numpy(), plain.cpu().numpy(), atol=1e-5)


def test_on_a_gpu_each_step_but_the_first_is_a_graph_launch(standin):
    trainer = train(replace(SMALL, device="cuda"), stripes())
    assert Graph.launches == trainer.total_steps - 1


@pytest.mark.parametrize(("optimizer", "schedule"), [("adam", "one-cycle"), ("sgd", "one-cycle"), ("sgd", "constant")])
def test_the_recipe_and_its_metrics_match_pytorch(optimizer, schedule):
    torch = pytest.importorskip("torch")
    sample = minidl.data.load("sample")
    data = ImageData(limited(sample.train, 36), limited(sample.test, 20), sample.classes)
    choices = {"optimizer": optimizer, "schedule": schedule, "weight_decay": 0.01, "label_smoothing": 0.1}
    trainer = Trainer(replace(SMALL, dtype="float64", lr=0.01, **choices), data)
    model = workloads.build(torch.nn, "mlp").double()
    model.load_state_dict({key: torch.tensor(value.numpy()) for key, value in trainer.model.state_dict().items()})
    kind, options = (torch.optim.AdamW, {}) if optimizer == "adam" else (torch.optim.SGD, {"momentum": 0.9})
    peer = kind(model.parameters(), lr=0.01, weight_decay=0.01, **options)
    cycle = torch.optim.lr_scheduler.OneCycleLR(peer, 0.01, total_steps=10) if schedule == "one-cycle" else None
    for first_step in (0, 5):
        total = 0
        for x, y in trainer.batches.starting_at(first_step):
            peer.zero_grad()
            scores = model(torch.tensor(x.numpy()))
            loss = torch.nn.functional.cross_entropy(scores, torch.tensor(y.numpy()), label_smoothing=0.1)
            loss.backward()
            peer.step()
            if cycle:
                cycle.step()
            total += loss.item() * len(y)
    scores = model.eval()(torch.tensor((data.test.images - data.train.images.mean()) / data.train.images.std()))
    labels = torch.tensor(data.test.labels)

    list(trainer.steps())
    last = trainer.history[-1]
    assert last.train_loss == pytest.approx(total / 36, rel=1e-6)
    assert last.test_loss == pytest.approx(torch.nn.functional.cross_entropy(scores, labels).item(), rel=1e-6)
    assert last.test_accuracy == (scores.argmax(1) == labels).double().mean().item()


class Noisy(nn.Module):
    def __init__(self, shape):
        self.scale = nn.Parameter(minidl.rand(shape))

    def forward(self, x):
        return x * self.scale + minidl.rand_like(x)


@reference_kernels()
def test_one_seed_gives_every_norm_the_same_weights_and_batches():
    def seen(norm, seed=3):
        trainer = Trainer(replace(SMALL, model="cnn", norm=norm, seed=seed, flip=True, crop=1, cutout=2), stripes())
        layers = [layer for layer in trainer.model if isinstance(layer, nn.Conv2d | nn.Linear)]
        weights, inputs = [layer.weight.detach().numpy().tobytes() for layer in layers], []
        trainer.model.register_forward_pre_hook(lambda _, args: inputs.append(args[0].numpy().tobytes()))
        list(trainer.steps())
        return weights, inputs

    assert seen("batch") == seen("frn") == seen(f"{__file__}:Noisy")
    assert all(ours != others for ours, others in zip(seen("batch"), seen("batch", seed=4), strict=True))


def test_each_epoch_has_every_image_once_in_a_new_order():
    batches = Trainer(SMALL, stripes(41)).batches
    first, second = ([row.numpy().tobytes() for x, _ in batches.starting_at(step) for row in x] for step in (0, 5))
    assert first != second
    assert len(first) == len(set(first)) == 41
    assert set(first) == set(second)


@pytest.mark.parametrize(
    ("count", "size", "sizes"),
    [(8, 4, [4, 4]), (9, 4, [4, 5]), (10, 4, [4, 4, 2]), (3, 128, [3]), (140, 128, [140]), (2, 1, [1, 1])],
)
def test_a_tiny_leftover_joins_the_last_batch(count, size, sizes):
    assert batch_sizes(count, size) == sizes


def test_each_channel_is_standardized_and_a_constant_one_stays_finite():
    images = np.random.default_rng(0).integers(256, size=(5, 3, 4, 4), dtype=np.uint8)
    images[:, 1] = 77
    scaled = Inputs.measure(images).scale(images, Settings())
    assert scaled.dtype == np.float32
    np.testing.assert_allclose(scaled.mean((0, 2, 3)), 0, atol=1e-6)
    np.testing.assert_allclose(scaled.std((0, 2, 3)), [1, 0, 1], atol=1e-6)


def test_a_limit_draws_from_all_of_data_that_is_sorted_by_class():
    split = limited(Split(np.zeros((300, 1, 1, 1), np.uint8), np.arange(300) // 100), 30)
    assert (len(split), set(split.labels)) == (30, {0, 1, 2})


def test_testing_between_steps_does_not_disturb_training():
    data, watched = stripes(), Trainer(SMALL, stripes())
    for _ in watched.steps():
        watched.classifier.probabilities(data.test.images)
    assert watched.history[-1].test_loss == train(SMALL, data).history[-1].test_loss


def test_divergence_has_its_own_exception():
    with pytest.raises(Diverged, match="learning rate below 1e"):
        train(replace(SMALL, norm="none", optimizer="sgd", lr=1e12), stripes())


@pytest.mark.parametrize(
    "bad", [{"epochs": 0}, {"batch_size": 1.5}, {"lr": float("nan")}, {"seed": -1}, {"limit": 0}, {"dtype": "int8"}]
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad)).replace("_", "-")):
        Settings(**bad)


@pytest.mark.parametrize("schedule", ["one-cycle", "constant"])
def test_the_rate_peaks_after_the_warm_up(schedule):
    trainer = Trainer(replace(SMALL, schedule=schedule, warmup=4, lr=0.01), stripes())
    (group,) = trainer.optimizer.param_groups
    rates = [group["lr"]] + [group["lr"] for _ in trainer.steps()]
    assert np.all(np.diff(rates[:5]) > 0) and rates[4] == pytest.approx(0.01) == max(rates)
    with pytest.raises(ValueError, match="Shorten it"):
        Trainer(replace(SMALL, schedule=schedule, warmup=100), stripes())


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_clipping_bounds_the_first_step(dtype):
    trainer = Trainer(replace(SMALL, optimizer="sgd", schedule="constant", lr=1.0, clip=0.01, dtype=dtype), stripes())
    before = nn.utils.parameters_to_vector(trainer.model.parameters())
    for _ in trainer.steps():  # loss scaling may skip a step or two
        if moved := (nn.utils.parameters_to_vector(trainer.model.parameters()) - before).norm().item():
            break
    assert moved == pytest.approx(0.01, rel=1e-2)


def test_gains_and_biases_can_be_kept_from_decay():
    trainer = Trainer(replace(SMALL, model="cnn", norm="layer", weight_decay=0.1, decay_gains=False), stripes())
    names = {id(p): name for name, p in trainer.model.named_parameters()}
    decayed, others = trainer.optimizer.param_groups
    assert [names[id(p)] for p in decayed["params"]] == ["0.weight", "4.weight", "9.weight", "11.weight"]
    assert (decayed["weight_decay"], others["weight_decay"], len(others["params"])) == (0.1, 0, 6)


def test_the_losses_of_the_steps_make_up_that_of_the_epoch(device):
    trainer = train(replace(SMALL, device=device), stripes(44))
    by_epoch = np.average(np.reshape(trainer.losses, (2, -1)), 1, trainer.batches.sizes)
    assert by_epoch == pytest.approx([record.train_loss for record in trainer.history])


def test_a_notebook_gets_one_picture_that_is_kept_up_to_date(monkeypatch):
    pytest.importorskip("IPython")
    from IPython.core.interactiveshell import InteractiveShell

    shown = []
    monkeypatch.setattr(InteractiveShell.instance().display_pub, "publish", lambda **message: shown.append(message))
    try:
        train(SMALL, stripes(), plot=True)
    finally:
        InteractiveShell.clear_instance()
    assert len({message["transient"]["display_id"] for message in shown}) == 1
    assert shown[1]["data"]["image/png"] != shown[-1]["data"]["image/png"] and shown[-1]["update"]
