import copy
from dataclasses import replace

import numpy as np
import pytest

import minidl
from minidl import lab, nn
from minidl.training import Classifier, Settings
from minidl.training.batches import Inputs

IMAGES = np.random.default_rng(0).integers(256, size=(48, 1, 6, 6), dtype=np.uint8)


class Centre(nn.Module):
    """A user's batch norm, without the variance."""

    def __init__(self, shape):
        super().__init__()
        self.gain = nn.Parameter(minidl.ones(shape[0]))
        self.register_buffer("average", minidl.zeros(shape[0]))

    def forward(self, x):
        mean = x.mean(0) if self.training else self.average
        self.average = mean.detach()
        return (x - mean) * self.gain


def untrained(**settings):
    minidl.manual_seed(0)
    return Classifier.untrained(Settings(**settings), Inputs((1, 6, 6), [0.3], [0.2]), ["a", "b", "c"])


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("adapt", ["statistics", "entropy"])
def test_against_pytorch(adapt, compile):
    torch = pytest.importorskip("torch")

    def net(nn):
        body = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(), nn.Linear(64, 3)
        return nn.Sequential(*body)

    classifier, theirs = untrained(model="mlp", batch_size=8, compile=compile), net(torch.nn).eval()
    classifier = replace(classifier, model=net(nn))
    classifier.model.load_state_dict({key: minidl.tensor(x.numpy()) for key, x in theirs.state_dict().items()})
    optimizer = torch.optim.Adam(theirs[1].train().parameters(), 1e-3 * (adapt == "entropy"))
    expected = np.empty((48, 3))
    for batch in np.random.RandomState(0).permutation(48).reshape(-1, 8):
        guess = torch.distributions.Categorical(logits=theirs((torch.tensor(IMAGES[batch]) / 255 - 0.3) / 0.2))
        expected[batch] = guess.logits.detach()
        optimizer.zero_grad()
        guess.entropy().mean().backward()
        optimizer.step()
    np.testing.assert_allclose(lab.adapted_scores(classifier, IMAGES, adapt), expected, atol=1e-5)


@pytest.mark.parametrize("norm", ["batch", Centre])
def test_each_way_differs_starts_afresh_and_leaves_the_model_alone(norm):
    classifier = untrained(model="mlp", norm=norm, batch_size=8)
    before = copy.deepcopy(classifier.model.state_dict())
    found = [lab.adapted_scores(classifier, IMAGES, way) for way in ("none", "statistics", "entropy") * 2]
    assert np.array_equal(found[:3], found[3:])
    assert not np.allclose(found[0], found[1]) and not np.allclose(found[1], found[2])
    assert all(minidl.equal(x, before[key]) for key, x in classifier.model.state_dict().items())
    assert all(x.requires_grad and x.grad is None for x in classifier.model.parameters())


def test_without_a_norm_nothing_adapts():
    classifier = untrained(model="mlp", norm="none", batch_size=47)
    np.testing.assert_allclose(*(lab.adapted_scores(classifier, IMAGES, way) for way in ("none", "entropy")), atol=1e-5)
    with pytest.raises(ValueError, match="Choose from none"):
        lab.adapted_scores(classifier, IMAGES, "tent")
