import pytest

import minidl
from minidl import nn, tensor
from tests.oracle import from_pytorch


@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("tensor([0.99999, 1])", {}),
        ("tensor([[0.5, -12.25], [3, 0.125]])", {}),
        ("tensor([1e-6, 1, 0])", {}),
        ("tensor([1e-6, 10.5])", {"sci_mode": False, "precision": 7}),
        ("tensor([3.0, -20, inf])", {}),
        ("tensor(2.5)", {}),
        ("tensor([[True], [False]])", {}),
        ("tensor([[1], [-200]])", {}),
        ("zeros(0, 3)", {}),
        ("arange(9) / 7", {"threshold": 5, "profile": "short"}),
    ],
)
def test_the_digits_are_pytorchs(code, options):
    def printed(torch):
        torch.set_printoptions(**options)
        text = repr(eval(code, vars(torch).copy()))
        torch.set_printoptions(profile="default")
        return [list(text.replace(",  ...", ", ...").encode())]

    assert bytes(printed(minidl)[0]) == bytes(from_pytorch((code, options), printed)[0].tolist())


def test_a_result_shows_the_function_that_made_it():
    x = tensor([[1.0, 2.0]], requires_grad=True)
    results = x.mean(), x.max(), x.min(1).values, x.std(), nn.functional.cross_entropy(x, tensor([0]))
    assert [repr(y.grad_fn) for y in results] == ["<mean>", "<max>", "<min>", "<std>", "<cross_entropy>"]
    y = x.exp()
    assert y.contiguous() is y and repr(y).endswith("grad_fn=<exp>)")


def test_layers_and_optimizers_show_their_settings():
    layer = nn.Linear(2, 3, bias=False)
    assert repr(layer) == "Linear(in_features=2, out_features=3, bias=False)"
    assert "bias" not in repr(nn.BatchNorm1d(2, affine=False))
    assert repr(minidl.optim.SGD(layer.parameters(), 0.5)).startswith("SGD(tensors=1, lr=0.5, momentum=0")


def test_the_graph_can_be_walked_as_in_pytorch():
    x = tensor(1.0, requires_grad=True)
    (product, _), (nothing, _) = (2 * x.sin() + 1).grad_fn.next_functions
    sine = product.next_functions[0][0]
    assert nothing is None and sine.next_functions[0][0].variable is x and not hasattr(sine, "variable")
