import pytest

import minidl
from minidl import nn
from minidl.layers.norm.registry import _built_in
from tests.layers.norm.helpers import assert_close, draw, scrambled, snapshot


def cnn():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(2, 8, 3, groups=2, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(48, 6), nn.BatchNorm1d(6, affine=False), nn.ReLU(), nn.Linear(6, 3)),
    )


def kinds(model):
    return [type(module).__name__ for module in model.modules()]


@pytest.mark.parametrize("name", sorted(_built_in))
def test_any_norm_can_be_swapped_in_and_out(name, device):
    model, x = cnn().double().to(device).eval(), draw(4, 2, 4, 5, device=device)
    first_conv = model[0][0]
    assert nn.replace_norms(model, name, example=x) is model
    assert repr(model[0][1]) == repr(nn.make_norm(name, (8, 2, 3)))
    assert repr(model[3]) == repr(nn.make_norm(name, (6,)))
    assert model[0][0] is first_conv
    assert not any(module.training for module in model.modules())
    model.train()(x).sum().backward()

    for _ in range(2):
        nn.replace_norms(model, "group")
        assert (kinds(model).count("GroupNorm"), kinds(model).count("ReLU")) == (2, 2)
    assert model(x).shape == (4, 3)


@pytest.mark.parametrize("name", sorted(_built_in - {"activation"}))
def test_swapping_needs_no_example(name):
    model = nn.replace_norms(nn.replace_norms(cnn(), "group"), name)
    assert model(minidl.randn(4, 2, 4, 5)).shape == (4, 3)


def test_a_norm_that_needs_the_map_size_asks_for_an_example():
    model = cnn()
    before = repr(model)
    with pytest.raises(ValueError, match="example=x"):
        nn.replace_norms(model, "activation")
    with pytest.raises(ValueError, match="do not divide 6"):
        nn.replace_norms(model, "group", groups=4)
    assert repr(model) == before
    with pytest.raises(ValueError, match="holds no norm"):
        nn.replace_norms(nn.Linear(2, 2), "group")


def test_a_norm_with_its_own_activation_displaces_the_relu():
    assert "ReLU" not in kinds(nn.replace_norms(cnn(), "frn"))


def test_norms_in_attributes_and_plain_containers_are_swapped_and_stay_shared():
    model, shared = nn.Module(), nn.BatchNorm2d(4)
    model.first, model.blocks = shared, [{"norm": nn.LayerNorm((4, 2, 2))}, (shared, nn.GroupNorm(2, 8))]
    nn.replace_norms(model, "dyt")
    assert kinds(model) == ["Module", "DynamicTanh", "DynamicTanh", "DynamicTanh"]
    assert model.blocks[1][0] is model.first


def test_folding_keeps_the_function_and_spares_the_original(device):
    model, x = scrambled(cnn().double().to(device)), draw(4, 2, 4, 5, device=device)
    model[0][1] = nn.FrozenBatchNorm.from_batch_norm(model[0][1])
    before = snapshot(model)
    folded = nn.fold_batch_norm(model)
    assert (snapshot(model), model.training) == (before, True)
    assert not any("Norm" in kind for kind in kinds(folded))
    assert_close(folded(x), model.eval()(x))


def test_folding_a_layer_that_is_used_twice():
    tied, x = nn.Linear(3, 3), draw(4, 3)
    model = scrambled(nn.Sequential(tied, nn.BatchNorm1d(3), tied, nn.ReLU(), nn.BatchNorm1d(3)).double()).eval()
    assert_close(nn.fold_batch_norm(model)(x), model(x))


@pytest.mark.parametrize(
    "pair",
    [
        lambda: (nn.Linear(3, 3), nn.BatchNorm1d(3, track_running_stats=False)),
        lambda: (nn.Linear(3, 3), nn.BatchNorm2d(3)),
        lambda: (nn.Linear(3, 3), nn.SwitchableNorm(3)),
        lambda: (nn.weight_norm(nn.Linear(3, 3)), nn.BatchNorm1d(3)),
    ],
)
def test_what_is_not_affine_is_not_folded(pair):
    with pytest.raises(ValueError, match="nothing to fold"):
        nn.fold_batch_norm(nn.Sequential(*pair()))


@pytest.mark.parametrize(
    ("layers", "right", "wrong"),
    [
        (lambda: (nn.Linear(3, 3), nn.BatchNorm1d(3)), (2, 3), (2, 3, 3)),
        (lambda: (nn.Conv2d(3, 3, 1), nn.FrozenBatchNorm(3)), (2, 3, 3, 3), (3, 3, 3)),
    ],
)
def test_a_folded_model_refuses_input_whose_channels_lie_on_another_axis(layers, right, wrong):
    model = scrambled(nn.Sequential(*layers()).double()).eval()
    folded = nn.fold_batch_norm(model)
    assert_close(folded(draw(*right)), model(draw(*right)))
    with pytest.raises(ValueError, match="before fold_batch_norm"):
        folded(draw(*wrong))


@pytest.mark.parametrize("name", ["sync", "ghost", "renorm"])
def test_batch_norms_relatives_are_folded(name):
    model = scrambled(nn.Sequential(nn.Conv2d(2, 3, 3), nn.make_norm(name, (3, 2, 2))).double()).eval()
    folded, x = nn.fold_batch_norm(model), draw(2, 2, 4, 4)
    assert not list(folded.buffers())
    assert_close(folded(x), model(x))
