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


class OverTime(nn.Module):
    def __init__(self, dim):
        pass

    def forward(self, x):
        return x - x.mean(1, keepdim=True)


def test_a_norm_gets_tokens_whole_and_check_norm_sees_it_mix_them():
    x = draw(4, 8, 6)
    assert_close(nn.make_norm(OverTime, 6, feature_axis=-1)(x), x - x.mean(1, keepdim=True))
    assert_close(nn.make_norm(OverTime, 6, feature_axis=-1, per_token=True)(x), x - x.mean(2, keepdim=True))
    report = " ".join(str(lab.check_norm(OverTime, (4, 8, 6), feature_axis=-1)).split())
    assert "leaks the" in report and "OverTime(dim=6) gets its input whole, with the features on axis -1" in report


def test_two_readings_that_differ_are_refused_until_one_is_chosen():
    with pytest.raises(ValueError, match="own_axis=1 or own_axis=-1"):
        nn.make_norm(OverTime, (6, 3, 2))
    x = draw(4, 6, 3, 2)
    assert_close(nn.make_norm(OverTime, (6, 3, 2), own_axis=1)(x), x - x.mean(1, keepdim=True))
    assert_close(nn.make_norm(OverTime, (6, 3, 2), own_axis=-1)(x), x - x.mean(2, keepdim=True))


def test_a_group_norm_stays_one_whatever_its_argument_is_called():
    class Groups(nn.GroupNorm):
        def __init__(self, dim):
            super().__init__(2, dim)

    x, tokens = draw(4, 6, 3, 2), draw(4, 5, 6)
    assert_close(nn.make_norm(Groups, (6, 3, 2)).double()(x), nn.functional.group_norm(x, 2))
    assert_close(nn.make_norm(Groups, 6, feature_axis=-1).double()(tokens), nn.functional.group_norm(tokens.mT, 2).mT)


def test_a_norm_for_a_fixed_number_of_axes_gets_the_positions_regrouped():
    class ThreeAxes(TokenRMS):
        def forward(self, x):
            _, _, _ = x.shape
            return (x - x.mean(1, keepdim=True)) * self.gain

    class Rows(TokenRMS):
        def forward(self, x):
            _, _ = x.shape
            return x - x.mean(0)

    x, tokens = draw(4, 6, 3, 2), draw(4, 5, 6)
    assert_close(nn.make_norm(ThreeAxes, (6, 3, 2)).double()(x), x - x.mean((2, 3), keepdim=True))
    by_instance = nn.make_norm(nn.InstanceNorm2d, 6, feature_axis=-1)
    assert_close(by_instance(tokens), nn.functional.instance_norm(tokens.mT).mT)
    with pytest.raises(ValueError, match="per_token=true"):
        nn.make_norm(Rows, (6, 3, 2))
    assert_close(nn.make_norm(Rows, (6, 3, 2), per_token=True)(x), x - x.mean((0, 2, 3), keepdim=True))


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("eps=1e-8", {"eps": 1e-8}),
        ("p=0.5, dim=1", {"p": 0.5, "dim": 1}),
        ("", {}),
        ("groups=2, num_channels=None", {"groups": 2, "num_channels": 6}),
        ("dim=768", {"dim": 6}),
        ("sample", {"sample": (6, 3, 2)}),
        ("planes, channels_last", {"planes": 6, "channels_last": False}),
    ],
)
def test_only_an_argument_for_the_size_gets_it(signature, expected):
    build = eval(f"lambda {signature}: made(locals())", {"made": lambda given: _Holder(given)})
    assert nn.make_norm(build, (6, 3, 2)).given == expected


class _Holder(nn.Module):
    def __init__(self, given):
        self.given = given

    def forward(self, x):
        return x


def test_an_argument_that_cannot_be_guessed_is_asked_for():
    with pytest.raises(TypeError, match=r"missing num_groups.*num_groups=\.\.\."):
        nn.make_norm(nn.GroupNorm, (6, 3, 2))
    assert nn.make_norm(nn.GroupNorm, (6, 3, 2), num_groups=3).num_channels == 6


def test_swapping_keeps_the_axis_and_the_activation_of_a_subclass():
    class OverChannels(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.movedim(1, -1)).movedim(-1, 1)

    class Activating(nn.BatchNorm2d):
        def __init__(self, features):
            super().__init__(features)
            self.act = nn.Tanh()

        def forward(self, x):
            return self.act(super().forward(x))

    x, model = minidl.randn(3, 4, 4, 4), nn.Sequential(OverChannels(4), Activating(4))
    nn.replace_norms(model, "instance", example=x, verbose=False)
    assert minidl.allclose(model(x), nn.functional.instance_norm(x).tanh(), atol=1e-4)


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
