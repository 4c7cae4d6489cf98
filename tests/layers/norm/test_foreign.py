"""Norms as people have them: classes, instances, and those written for PyTorch."""

import pytest

import minidl
from minidl import lab, nn
from tests.layers.norm.helpers import assert_close, draw, scrambled


class TokenRMS(nn.Module):
    def __init__(self, dim, eps=1e-6):
        self.eps, self.gain = eps, nn.Parameter(minidl.ones(dim))

    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt() * self.gain


class AlsoTokens(TokenRMS):
    def __init__(self, num_features):
        super().__init__(num_features)


class ChannelGain(nn.Module):
    def __init__(self, num_features):
        self.gain = nn.Parameter(minidl.ones(num_features))

    def forward(self, x):
        return x * self.gain.view(1, -1, 1, 1)


@pytest.mark.parametrize("kind", [TokenRMS, AlsoTokens])
@pytest.mark.parametrize("sample", [(4,), (4, 3), (4, 4, 4), (2, 2, 2)], ids=str)
def test_a_norm_for_tokens_works_along_the_channels_of_an_image(kind, sample):
    norm, x = scrambled(nn.make_norm(kind, sample)).double(), draw(4, *sample)
    assert norm.gain.shape == sample[:1]
    gain = norm.gain.view(-1, *[1] * (len(sample) - 1))
    assert_close(norm(x), x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt() * gain)


def test_a_norm_for_images_is_left_as_it_is():
    norm, x = scrambled(nn.make_norm(ChannelGain, (4, 4, 4))).double(), draw(4, 4, 4, 4)
    assert_close(norm(x), x * norm.gain[:, None, None])
    assert nn.make_norm(nn.BatchNorm2d, (4, 4, 4)).num_batches_tracked == 0


def test_a_norm_that_takes_a_shape_still_gets_one():
    assert nn.make_norm(nn.LayerNorm, (4, 2, 3)).weight.shape == (4, 2, 3)
    assert nn.make_norm(lambda dim: nn.GroupNorm(1, dim[0]), (4, 2, 3)).weight.shape == (4,)
    assert nn.make_norm(TokenRMS, (4, 2, 3), takes_shape=True).gain.shape == (4, 2, 3)


def test_check_norm_takes_a_class():
    report = lab.check_norm(TokenRMS, (4, 8, 2, 2))
    assert not report.faults and "TokenRMS" in str(report)


def test_the_layers_to_swap_can_be_named_and_are_listed(capsys):
    class OwnNorm(TokenRMS):
        pass

    def model():
        return nn.Sequential(nn.Linear(3, 4), OwnNorm(4), nn.LayerNorm(4), nn.LayerNorm(4))

    def swapped(**options):
        return [isinstance(layer, nn.DynamicTanh) for layer in nn.replace_norms(model(), "dyt", **options)][1:]

    assert swapped() == [False, True, True]
    assert capsys.readouterr().err.splitlines()[:2] == [
        "1: OwnNorm with 4 parameters stays. To swap it too, name it in only=.",
        "2: LayerNorm with 8 parameters -> DynamicTanh with 9 parameters",
    ]
    assert swapped(only=[OwnNorm, "3"]) == [True, False, True]
    assert nn.replace_norms(model(), "dyt", only=OwnNorm)(minidl.randn(2, 5, 3)).shape == (2, 5, 4)
    with pytest.raises(ValueError, match="matches 'blocks"):
        swapped(only="blocks.*")
