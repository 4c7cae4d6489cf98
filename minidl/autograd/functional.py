"""Whole derivatives of a function. `inputs` is a tensor or a tuple of them, and the results nest in the same way."""

from collections.abc import Callable, Sequence
from typing import Any

from minidl.autograd.forward import ForwardMode
from minidl.autograd.gradients import as_tuple, grad
from minidl.ops.creation import zeros_like
from minidl.ops.shapes import stack
from minidl.tensor import Tensor
from minidl.tensor.modes import enable_grad, watched_by, watchers

__all__ = ["hessian", "hvp", "jacobian", "jvp"]


@enable_grad()
def jacobian(func: Callable[..., Any], inputs: Any, create_graph: bool = False) -> Any:
    """J[i][j] = d output i / d input j, of shape (*output.shape, *input.shape). One backward pass for each value."""
    variables = _variables(inputs, create_graph)
    outputs = func(*variables)
    blocks = []
    for y in as_tuple(outputs):
        rows = [_gradients([value], variables, [None], create_graph) for value in y.flatten()]
        by_input = [
            stack([row[j] for row in rows]).reshape(y.shape + x.shape) if rows else x.new_zeros(y.shape + x.shape)
            for j, x in enumerate(variables)
        ]
        blocks.append(_nested_like(inputs, by_input))
    return _nested_like(outputs, blocks)


def hessian(func: Callable[..., Tensor], inputs: Any, create_graph: bool = False) -> Any:
    """H[i][j] = d² func / d input i d input j, for a `func` that returns one value."""

    def gradient(*variables: Tensor) -> Any:
        return _nested_like(inputs, _gradients([_scalar(func(*variables))], variables, [None], create_graph=True))

    return jacobian(gradient, inputs, create_graph)


@enable_grad()
def hvp(func: Callable[..., Tensor], inputs: Any, v: Any = None, create_graph: bool = False) -> tuple[Tensor, Any]:
    """(func(inputs), H v), without forming the Hessian H. `v` has the shapes of `inputs`."""
    variables = _variables(inputs, create_graph)
    vectors = (None,) * len(variables) if v is None else as_tuple(v)
    if len(vectors) != len(variables):
        raise ValueError(f"hvp needs one v for each of the {len(variables)} inputs, got {len(vectors)}")
    value = _scalar(func(*variables))
    slopes = _gradients([value], variables, [None], create_graph=True)
    products = _gradients(slopes, variables, vectors, create_graph)  # v' H, which is H v since H is symmetric
    return value if create_graph else value.detach(), _nested_like(inputs, products)


@enable_grad()
def jvp(
    func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """(func(inputs), J v) in one forward pass, without forming the Jacobian J. `v` has the shapes of `inputs`.

    `v` may be left out if each input is one value. An output that does not depend on the inputs gets zeros, or is
    refused if `strict`. If `func` returns `grad(..., create_graph=True)`, J v is a Hessian-vector product.
    """
    create_graph = create_graph or any(isinstance(watcher, ForwardMode) for watcher in watchers.get())
    variables = _variables(inputs, create_graph)
    vectors = [x.new_ones(x.shape) for x in variables if x.numel() == 1] if v is None else as_tuple(v)
    if [getattr(vector, "shape", None) for vector in vectors] != [x.shape for x in variables]:
        raise ValueError(f"jvp needs a tensor v for each input, with the shapes {[x.shape for x in variables]}")
    mode = ForwardMode(create_graph)
    for x, vector in zip(variables, vectors, strict=True):
        mode.tangents[x._recorded_node("jvp")] = vector.to(x)
    with watched_by(mode):
        outputs = func(*variables)
    values, tangents = as_tuple(outputs), []
    for i, y in enumerate(values):
        tangent = mode.tangent_of(y)
        if tangent is None and strict:
            raise RuntimeError(f"output {i} does not depend on the inputs; pass strict=False to get zeros for it")
        tangents.append(zeros_like(y) if tangent is None else tangent.clone())
    mode.tangents.clear()  # the nodes point at the watcher
    if not create_graph:
        values, tangents = tuple(y.detach() for y in values), [tangent.detach() for tangent in tangents]
    return _nested_like(outputs, values), _nested_like(outputs, tangents)


def _variables(inputs: Any, create_graph: bool) -> list[Tensor]:
    """A node of its own for each input, so that inputs computed from each other are still varied one at a time."""
    return [x.clone() if create_graph and x.requires_grad else x.detach().requires_grad_() for x in as_tuple(inputs)]


def _gradients(
    outputs: Sequence[Tensor], variables: Sequence[Tensor], weights: Sequence[Tensor | None], create_graph: bool
) -> list[Tensor]:
    """As `grad`, with zeros where nothing depends on a variable."""
    live = [i for i, y in enumerate(outputs) if y.requires_grad]
    found = grad(
        [outputs[i] for i in live], variables, [weights[i] for i in live], True, create_graph, allow_unused=True
    )
    return [zeros_like(x) if g is None else g for x, g in zip(variables, found, strict=True)]


def _scalar(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ValueError("a Hessian needs a function that returns a tensor with one value; reduce it with sum()")
    return value


def _nested_like(model: Any, values: Sequence[Any]) -> Any:
    return values[0] if isinstance(model, Tensor) else tuple(values)
