"""The check of each exercise, on inputs that are drawn anew each time.

It holds no solution: the right values come from minidl. It does list the usual mistakes, so as to name them.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import minidl
from minidl.autograd import Function, grad, gradcheck, gradgradcheck
from minidl.autograd.functional import hessian
from minidl.layers import functional as F

# What an answer may not call, as the start of a function's full name.
AUTOGRAD = ("minidl.tensor.backward.", "minidl.autograd.gradients.", "minidl.autograd.functional.")
AUTOGRAD += ("minidl.tensor.primitive.backward", "minidl.tensor.primitive.apply_rules")
UNBROADCAST = ("minidl.ops.reductions.sum_to_size",)
SOFTMAX = tuple(f"minidl.ops.reductions.{name}" for name in ("softmax", "log_softmax", "logsumexp"))
SOFTMAX += ("minidl.layers.label_losses.", "scipy.special.")
NORMS = ("minidl.layers.norm.", "minidl.ops.normalization.")

EPS = 1e-5


class WrongAnswer(Exception):
    pass


class NotOwnWork(WrongAnswer):
    def __init__(self, culprit, result):
        super().__init__(f"It calls {culprit}(), which does the exercise for you. Write it out.")
        self.result = result


class Exercise(NamedTuple):
    check: Callable  # takes the answer, and raises if that is wrong
    forbids: tuple[str, ...]
    needs: tuple[str, ...]
    seconds: float


EXERCISES = defaultdict(dict)  # by lesson, and then by name


def exercise(lesson, forbids=AUTOGRAD, needs=(), seconds=0):
    """Declare the check of the exercise that has the same name. `seconds` is added to the grader's time limit."""
    return lambda check: EXERCISES[lesson].update({check.__name__: Exercise(check, forbids, needs, seconds)})


def normal(*shape):
    return minidl.randn(shape, dtype=minidl.float64)


def require(condition, advice):
    if not condition:
        raise WrongAnswer(advice)


def as_array(x):
    if isinstance(x, list | tuple):
        return np.array([as_array(each) for each in x])
    return x.detach().numpy() if isinstance(x, minidl.Tensor) else np.asarray(x)


def agreement(got, expected):
    """Element by element, with room for an answer that works in float32."""
    return np.isclose(got, expected, rtol=1e-4, atol=1e-5 * abs(expected).max())


def on_copies(answer, *arguments):
    """An answer may write to its arguments without spoiling the check."""
    return answer(*(x.detach().clone() if isinstance(x, minidl.Tensor) else x for x in arguments))


def compare(result, expected, mistakes=(), hint=""):
    """`expected` has each result by name. A mistake is a result's name, the value that it then has, and advice."""
    is_several = isinstance(result, tuple) or (isinstance(result, list) and len(expected) > 1)
    results = tuple(result) if is_several else (result,)
    wanted = f"({', '.join(expected)})" if len(expected) > 1 else next(iter(expected))
    require(all(x is not None for x in results), f"Return {wanted}. Is a `return` missing, or a value?")
    require(len(results) == len(expected), f"Return {wanted}. You return {len(results)} in all.")
    for x in results:
        require(as_array(x).dtype.kind in "fiu", f"Return {wanted} as numbers, not as a {type(x).__name__}.")
    for name, got, right in zip(expected, map(as_array, results), map(as_array, expected.values()), strict=True):
        if got.shape != right.shape:
            advice = "Is it transposed?" if got.shape == right.shape[::-1] else hint
            raise WrongAnswer(f"{name} must have shape {right.shape}, but has {got.shape}. {advice}")
        for index in map(tuple, np.argwhere(~agreement(got, right)).tolist()):
            known = (text for key, wrong, text in mistakes if key == name and agreement(got, as_array(wrong)).all())
            place = f"{name}{list(index) or ''}"
            raise WrongAnswer(f"{place} must be {right[index]:.6g}, but is {got[index]:.6g}.\n{next(known, hint)}")


def by_the_tape(forward, dy, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    return grad(forward(*inputs), inputs, dy)


def check_backward(rule, forward, inputs, mistakes=lambda dy, *inputs: ()):
    """`rule(dy, *inputs)` must return the gradient of each input of `forward`. `inputs` has them by name."""
    tensors = list(inputs.values())
    dy = normal(*forward(*tensors).shape)
    expected = dict(zip([f"d{name}" for name in inputs], by_the_tape(forward, dy, *tensors), strict=True))
    result = on_copies(rule, dy, *tensors)
    unknown = "Sum over the axes along which its input was broadcast, and keep those that it has with length 1."
    try:
        compare(result, expected, mistakes(dy, *tensors), unknown)
    except WrongAnswer as error:
        fault, _, advice = str(error).partition("\n")
        if advice != unknown:
            raise
        raise WrongAnswer(f"{fault}\n{diagnosis(rule, forward, tensors)}".strip()) from None


def diagnosis(rule, forward, inputs):
    """What `gradcheck` makes of a wrong rule."""

    class Answer(Function):
        @staticmethod
        def forward(ctx, *values):
            return forward(*values)

        @staticmethod
        def backward(ctx, dy):
            return on_copies(rule, dy, *inputs)

    try:
        gradcheck(Answer.apply, [x.detach().requires_grad_() for x in inputs])
    except RuntimeError as error:
        return str(error).splitlines()[-1]
    except TypeError:  # the rule returns arrays or lists
        pass
    return ""


def check_function(function, forward, *arguments, checks=(gradcheck,)):
    """A Function must compute `forward`, and its backward pass must fit that."""
    compare(function.apply(*arguments), {"forward": forward(*arguments)}, hint="Leave `forward` as it was.")
    for check in checks:
        try:
            check(function.apply, arguments)
        except NotImplementedError:
            raise
        except RuntimeError as error:
            raise WrongAnswer(error) from None


# Lesson 0


class Node:
    """It stands in for the lesson's Value, and its rule has any slopes that we like."""

    clock = itertools.count()

    def __init__(self, *inputs):
        self.data, self.grad, self.inputs, self.number = normal().item(), 0.0, inputs, next(self.clock)
        self.slopes = normal(len(inputs)).tolist()
        self.rule = (lambda dy: tuple(dy * slope for slope in self.slopes)) if inputs else None


def tangle():
    """Nodes, oldest first, with shortcuts of several lengths. The last is the loss, and the first is not used."""
    nodes = [Node(), Node(), Node()]
    nodes.append(Node(nodes[1], nodes[2]))
    for _ in range(3):
        last, other = nodes[-1], nodes[minidl.randint(1, len(nodes), ()).item()]
        nodes.append(Node(last, last))
        nodes.append(Node(last, nodes[-1]))
        nodes.append(Node(nodes[-1], other))
        nodes.append(Node(nodes[-1], last))
    return nodes


def check_op(op, forward, *names):
    inputs, dy = [Node() for _ in names], normal()
    for i, x in enumerate(inputs, 1):
        x.data = -0.5 * i - minidl.rand(()).item() / 3  # away from 0 and from each other, where slips would not show
    y, tensors = op(*inputs), [minidl.tensor(x.data, dtype=minidl.float64) for x in inputs]
    require(hasattr(y, "rule"), "Return a Value.")
    compare(y.data, {"data": forward(*tensors)})
    require(list(y.inputs) == inputs and y.rule, "The new Value needs its inputs, in their order, and a rule.")
    require(isinstance(y.rule(1.0), tuple | list), "A rule returns a tuple. With one input, write (slope,).")
    right = dict(zip(names, by_the_tape(forward, dy, *tensors), strict=True))
    mistakes = [(name, right[name] / dy, "A rule must multiply the slope by dy.") for name in names]
    mistakes += [(names[0], right[names[-1]], "The two gradients have changed places.")]
    compare(y.rule(dy.item()), right, mistakes, "Derive the slope again. Does it need the op's input, or its result?")


@exercise(0)
def mul(answer):
    check_op(answer, minidl.mul, "da", "db")


@exercise(0)
def tanh(answer):
    check_op(answer, minidl.tanh, "dx")


@exercise(0)
def users_first(answer):
    _, *nodes = tangle()
    order = list(answer(nodes[-1]) or [])
    require(len(set(order)) == len(order), "A Value that is used twice must still be listed only once.")
    require(set(order) == set(nodes), "List the loss and every Value that it came from, down to those without inputs.")
    require(order[0] is nodes[-1], "The loss must come first. Is the list the wrong way round?")
    is_late = all(order.index(node) < order.index(source) for node in nodes for source in node.inputs)
    require(is_late, "A Value comes before one of its users. The order in which you meet them is not enough.")


@exercise(0)
def backward(answer):
    _, *nodes = tangle()
    twins = {}
    for node in nodes:
        terms = [slope * twins[source] for slope, source in zip(node.slopes, node.inputs, strict=True)]
        twins[node] = sum(terms) if terms else normal().requires_grad_()
    answer(nodes[-1])
    require(nodes[-1].grad == 1, "The loss's own gradient is 1. Start from that.")
    hint = "A Value that is used several times gets the sum of what its users send, before its own rule runs."
    for node, right in zip(nodes, grad(twins[nodes[-1]], list(twins.values())), strict=True):
        require(math.isclose(node.grad, right, rel_tol=1e-6, abs_tol=1e-9), f"A gradient is wrong. {hint}")


@exercise(0)
def descend(answer):
    weights, slopes, rate = [Node(), Node(), Node()], normal(3), 0.1 + minidl.rand(()).item()
    start = np.array([w.data for w in weights])
    for w, slope in zip(weights, slopes.tolist(), strict=True):
        w.grad = slope
    answer(weights, rate)
    step = rate * slopes.numpy()
    mistakes = [("data", start + step, "That is uphill."), ("data", start, "Change each weight's data in place.")]
    compare(np.array([w.data for w in weights]), {"data": start - step}, mistakes, "Move by rate times the gradient.")
    require(not any(w.grad for w in weights), "Set each grad back to 0, or the next backward pass will add to it.")


# Lesson 1


@exercise(1)
def sigmoid_backward(answer):
    check_backward(answer, minidl.sigmoid, {"x": normal(5)})


@exercise(1)
def divide_backward(answer):
    check_backward(answer, minidl.div, {"a": normal(5), "b": normal(5).abs() + 0.5})
    check_backward(answer, minidl.div, {"a": normal(5), "b": -normal(5).abs() - 0.5})


@exercise(1)
def used_twice_backward(answer):
    check_backward(answer, lambda x: x * x.sin(), {"x": normal(5)})


# Lesson 2


@exercise(2, AUTOGRAD + UNBROADCAST)
def scale_rows_backward(answer):
    for rows, columns in ((4, 3), (2, 5)):
        check_backward(answer, minidl.mul, {"x": normal(rows, columns), "scale": normal(rows, 1)})


@exercise(2, AUTOGRAD + UNBROADCAST)
def linear_backward(answer):
    for n, d, k in ((4, 3, 2), (3, 3, 3)):
        check_backward(answer, F.linear, {"x": normal(n, d), "w": normal(k, d), "b": normal(k)})


@exercise(2, AUTOGRAD + UNBROADCAST)
def unbroadcast(answer):
    hint = "Broadcasting adds axes in front, and stretches axes of length 1. Sum over both kinds, and keep the second."
    cases = [((2, 3, 4), shape) for shape in [(4,), (2, 1, 4), (3, 1), (2, 3, 4), (), (1, 3, 1)]] + [((3, 3), (3,))]
    for wide, shape in cases:
        gradient = normal(*wide)
        compare(on_copies(answer, gradient, shape), {"the result": gradient.sum_to_size(shape)}, hint=hint)


# Lesson 3


@exercise(3, AUTOGRAD + SOFTMAX)
def safe_log_softmax(answer):
    hint = "Subtracting a row's own maximum leaves its softmax as it was. And do not take the log of a p that may be 0."
    for z in (normal(4, 3), normal(2, 3) + minidl.tensor([[1000, 1000, 0], [-1000, -1000, -1000]])):
        compare(on_copies(answer, z), {"log_p": z.log_softmax(1)}, hint=hint)


@exercise(3)
def softmax_backward(answer):
    for shape in ((4, 3), (2, 5)):
        check_backward(answer, lambda z: z.softmax(1), {"z": normal(*shape)})


@exercise(3)
def TemperedCrossEntropy(answer):
    for rows, temperature in ((4, 2.5), (5, 0.3 + minidl.rand(()).item() / 2)):
        z, targets = normal(rows, 3).requires_grad_(), minidl.eye(3).double()[minidl.randint(0, 3, (rows,))]
        check_function(answer, lambda z, targets, t: F.cross_entropy(z / t, targets), z, targets, temperature)


# Lesson 4


@exercise(4, (*AUTOGRAD, "minidl.layers.conv.conv_transpose2d"), needs=("conv2d",))
def input_gradient(answer):
    hint = "Flip the taps along both image axes, swap the two channel axes, and pad dy by one less than the taps."
    for x, w in ((normal(2, 2, 4, 5), normal(3, 2, 2, 3)), (normal(1, 2, 4, 4), normal(2, 2, 3, 2))):
        dy = normal(*F.conv2d(x, w).shape)
        compare(on_copies(answer, dy, w), {"dx": by_the_tape(F.conv2d, dy, x, w)[0]}, hint=hint)


@exercise(4, (*AUTOGRAD, "minidl.layers.conv.conv_transpose2d"))
def strided_backward(answer):
    def forward(x, w):
        return F.conv2d(x.view(1, 1, 1, -1), w.view(1, 1, 1, -1), stride=2).flatten()

    for length, taps in ((7, 3), (9, 4)):  # in the second, the last input is never used
        check_backward(answer, forward, {"x": normal(length), "w": normal(taps)})


@exercise(4)
def max_pool_backward(answer):
    for length in (12, 20):
        x = minidl.randperm(length) - length / 2 + normal(length) / 100  # no two are close
        check_backward(answer, lambda x: x.view(-1, 2).amax(1), {"x": x})


# Lesson 5

NO_EPS = "EPS is missing. It matters here, since this input's variance is tiny."
EPS_OUTSIDE = "EPS belongs under the root, with the variance."
UNBIASED = "The variance that normalizes divides by N. Note that x.var() divides by N - 1 unless given correction=0."


def batches(*shape):
    """Two inputs: in one EPS is of no account, and in the other it is as large as the variance."""
    return [30 * (normal(*shape) + 1), 0.003 * (normal(*shape) + 1)]


@exercise(5, AUTOGRAD + NORMS)
def batch_norm_forward(answer):
    for x, training in itertools.product(batches(6, 3), (True, False)):
        old_mean, old_var = x.mean(0) * normal(3), x.var(0) * (0.2 + normal(3).abs())
        weight, bias, mean, var = normal(3), normal(3), old_mean.clone(), old_var.clone()
        y = F.batch_norm(x, mean, var, weight, bias, training, 0.1, EPS)
        result = on_copies(answer, x, old_mean, old_var, weight, bias, training)
        mistakes = batch_norm_forward_mistakes(x, old_mean, old_var, weight, bias, training)
        hint = f"This was with training={training}. Go through the formulas above, one at a time."
        compare(result, {"y": y, "running_mean": mean, "running_var": var}, mistakes, hint)


def batch_norm_forward_mistakes(x, old_mean, old_var, weight, bias, training):
    def y_from(mean, var, eps=EPS):
        return F.batch_norm(x, mean, var, weight, bias, eps=eps)

    batch, old = (x.mean(0), x.var(0, correction=0)), (old_mean, old_var)
    mean, var = batch if training else old
    in_training = "Training normalizes by the batch's own statistics, not by the running ones."
    in_evaluation = "Evaluation normalizes by the running statistics, not by the batch's."
    yield "y", y_from(*(old if training else batch)), in_training if training else in_evaluation
    yield "y", y_from(mean, var, 0), NO_EPS
    yield "y", y_from(mean, (var.sqrt() + EPS) ** 2, 0), EPS_OUTSIDE
    yield "y", y_from(mean, x.var(0)), UNBIASED
    yield "y", y_from(mean, (var + EPS) ** 2, 0), "Divide by the standard deviation, which is the variance's root."
    yield "y", F.batch_norm(x, mean, var, eps=EPS), "The weight and the bias are missing."
    yield "y", F.layer_norm(x, (3,), weight, bias, EPS), "That is layer norm. Take the statistics along axis 0."
    for name, before, now in (("running_mean", old_mean, x.mean(0)), ("running_var", old_var, x.var(0))):
        if not training:
            yield name, before.lerp(now, 0.1), "Evaluation leaves the running statistics as they are."
        yield name, before, "Training must move the running statistics."
        yield name, before.lerp(now, 0.9), "The batch has the share MOMENTUM, and the old value has the rest."
        yield name, now, "Move only a part of the way toward the batch's statistics."
    yield "running_var", old_var.lerp(batch[1], 0.1), "The running variance takes in the one that divides by N - 1."


def norm_mistakes(dy, x, axis, center=True):
    """Wrong gradients of a norm. The tape makes them, from forward passes that are wrong in the same way."""

    def dx(through_mean=True, through_var=True, eps=EPS, axis=axis):
        def forward(x):
            mean = x.mean(axis, keepdim=True) * center
            c = x - (mean if through_mean else mean.detach())
            var = (c * c).mean(axis, keepdim=True)
            return c / ((var if through_var else var.detach()) + eps).sqrt()

        return by_the_tape(forward, dy, x)[0]

    n, direct = x.shape[axis], dx(False, False)
    by_mean, by_var = dx(True, False) - direct, dx(False, True) - direct
    var = (x - x.mean(axis, keepdim=True) * center).square().mean(axis, keepdim=True)
    s = (var + EPS).sqrt()
    for mean_factor, var_factor, advice in [
        (0, 1, "The path through the mean is missing."),
        (1, 0, "The path through s is missing."),
        (0, 0, "That is the direct path alone. The mean and the variance depend on x too."),
        (-1, 1, "The term from the mean has the wrong sign."),
        (1, -1, "The term from s has the wrong sign."),
        (n, 1, "The term from the mean is N times too large: a mean hands 1/N to each of its values."),
        (1, n, "The term from s is N times too large: the variance is a mean, not a sum."),
        (n, n, "You have sums where means belong."),
        (1, 0.5, "The term from s is half its true size: a square's slope has a 2."),
        (1, 2, "The term from s is twice its true size: a root's slope has a 1/2."),
        (1, s, "The term from s has a centered value in place of a normalized one."),
        (1, s * s, "The term from s has centered values in place of normalized ones."),
    ]:
        yield "dx", direct + mean_factor * by_mean + var_factor * by_var, advice
    yield "dx", dx() * s, "The division by s is missing."
    yield "dx", dx() / s, "You divided by the variance. Divide by s, its root."
    yield "dx", dx(axis=1 - axis), f"Every mean, also in s and y, must be along axis {axis}."
    yield "dx", dx(eps=0), NO_EPS
    yield "dx", dx(eps=(var.sqrt() + EPS) ** 2 - var), EPS_OUTSIDE
    yield "dx", dx(eps=var / (n - 1) + EPS), UNBIASED
    yield "dx", dx() - dy.mean(axis, keepdim=True) / s, "No mean was taken from x, so none is taken from dy."


def training_batch_norm(x, weight=None, bias=None):
    return F.batch_norm(x, None, None, weight, bias, training=True, eps=EPS)


@exercise(5, AUTOGRAD + NORMS)
def batch_norm_backward(answer):
    for x in batches(6, 4):
        check_backward(answer, training_batch_norm, {"x": x}, lambda dy, x: norm_mistakes(dy, x, 0))


@exercise(5, AUTOGRAD + NORMS)
def affine_backward(answer):
    def mistakes(dy, x, weight, bias):
        _, dweight, dbias = by_the_tape(training_batch_norm, dy, x, weight, bias)
        yield "dx", by_the_tape(training_batch_norm, dy, x)[0], "The product with weight comes after the norm: undo it."
        yield "dweight", by_the_tape(minidl.mul, dy, x, weight)[1], "weight met the normalized x, not x itself."
        yield "dweight", dbias, "dweight and dbias have changed places."
        for name, right in (("dweight", dweight), ("dbias", dbias)):
            yield name, right / len(x), "A value that was broadcast gets the sum over its copies, not their mean."
        yield from norm_mistakes(dy * weight, x, 0)

    for x in batches(6, 4):
        check_backward(answer, training_batch_norm, {"x": x, "weight": normal(4), "bias": normal(4)}, mistakes)


@exercise(5, AUTOGRAD + NORMS)
def layer_norm_backward(answer):
    for x in batches(4, 6):
        check_backward(answer, lambda x: F.layer_norm(x, 6, eps=EPS), {"x": x}, lambda dy, x: norm_mistakes(dy, x, 1))


@exercise(5, AUTOGRAD + NORMS)
def rms_norm_backward(answer):
    def mistakes(dy, x):
        return norm_mistakes(dy, x, 1, center=False)

    for x in batches(4, 6):
        check_backward(answer, lambda x: F.rms_norm(x, (6,), eps=EPS), {"x": x}, mistakes)


# Lesson 6


@exercise(6, ("minidl.autograd.functional.",))
def hessian_times(answer):
    hint = "H @ v is the gradient of the number (gradient of f) . v, so the first gradient must be on the tape."
    mix, w, v = normal(3, 3), normal(3), normal(3)
    for f in (lambda w: (w * w).sum().sin() + w[0] * w[1], lambda w: (mix @ w).tanh().sum()):

        def only_at_w(point, f=f):
            require(point.equal(w), "That is a finite difference. Call f at w alone, and use create_graph=True.")
            return f(point)

        try:
            result = answer(only_at_w, w.clone().requires_grad_(), v.clone())
        except NotImplementedError:
            raise
        except RuntimeError as error:
            raise WrongAnswer(f"{error}\n{hint}") from None
        compare(result, {"H @ v": hessian(f, w) @ v}, hint=hint)


@exercise(6)
def largest_stable_rate(answer):
    hint = "The limit is 2 / (the largest eigenvalue of H). In H, mind the 2 from the square and the N from the mean."
    for features in (normal(20, 2), normal(30, 3) * normal(3) + 2):
        matrix = hessian(lambda w, x=features: (x @ w - 1).square().mean(), normal(features.shape[1]))
        compare(on_copies(answer, features), {"the rate": 2 / np.linalg.eigvalsh(matrix.numpy())[-1]}, hint=hint)


@exercise(6)
def Cube(answer):
    check_function(answer, lambda x: x**3, normal(3).requires_grad_(), checks=(gradcheck, gradgradcheck))
    x = normal(9) * minidl.tensor([1e-9, 1, 1e9] * 3)
    slopes = (by_the_tape(cube, minidl.ones_like(x), x)[0] for cube in (answer.apply, lambda x: x**3))
    require(minidl.allclose(*slopes, rtol=1e-13, atol=0), "That is only close, as a finite difference is. Derive it.")


# Lesson 7


@exercise(7, ("minidl.optim.",))
def adam_step(answer):
    for size, t in itertools.product((1, 1e-8), (3, 1)):  # eps matters only to the second size
        w, lr, m, v = normal(4).requires_grad_(), 0.5 + minidl.rand(()).item(), 0 * normal(4), 0 * normal(4)
        optimizer = minidl.optim.Adam([w], lr)
        for _ in range(t):
            w.grad = size * normal(4)
            before = w.detach().clone(), w.grad, m, v
            optimizer.step()
            m, v = (optimizer.state[w][name].clone() for name in ("exp_avg", "exp_avg_sq"))
        result = on_copies(answer, *before, t, lr)
        require(isinstance(result, tuple | list) and len(result) == 3, "Return (w, m, v).")
        first, second = 1 - 0.9**t, 1 - 0.999**t
        kept = "Return the average itself. Its correction is for this step alone."
        hint = "The old average has the share beta, and the new value the rest."
        compare(result[1:], {"m": m, "v": v}, [("m", m / first, kept), ("v", v / second, kept)], hint)
        mistakes = adam_mistakes(before[0], lr, m / first, (v / second).sqrt(), first, second)
        compare(result[0], {"w": w}, mistakes, f"m and v are right. This was step {t}; go through the last formula.")


def adam_mistakes(w, lr, mean, size, first, second):
    for step, advice in [
        (-mean / (size + 1e-8), "That is uphill."),
        (mean * first / (size * second**0.5 + 1e-8), "m and v start at 0, so both need their correction."),
        (mean * first / (size + 1e-8), "The correction of m is missing."),
        (mean / (size * second**0.5 + 1e-8), "The correction of v is missing."),
        (mean / (size**2 + 1e-8), "Divide by the root of v."),
        (mean / size, "EPS is missing. It matters here, since this gradient is tiny."),
        (mean / (size**2 + 1e-8).sqrt(), "Adam adds EPS after it takes the root."),
    ]:
        yield "w", w - lr * step, advice


@exercise(7, (*AUTOGRAD, "minidl.layers.dropout."))
def dropout_forward(answer):
    x = normal(100, 200).abs() + 1
    for p in (0.2, 0.6 + minidl.rand(()).item() / 5):
        compare(on_copies(answer, x, p, False), {"y": x}, hint="In evaluation, dropout changes nothing.")
        y, again = (as_array(on_copies(answer, x, p, True)) for _ in range(2))
        require(y.shape == x.shape, f"Return y, with the shape {x.shape} of x.")
        kept, slack = y != 0, 0.025  # seven standard deviations of the share that is dropped
        require(abs(kept.mean() - p) > slack, "p is the chance that a value is dropped, not that it is kept.")
        require(abs(kept.mean() - (1 - p)) < slack, f"With p = {p:.2f}, it dropped {1 - kept.mean():.0%} of x.")
        require(
            (kept != kept[0]).any() and (kept[:, 0] != kept.T).any(), "Draw for each value, not each row or column."
        )
        require((kept != (again != 0)).any(), "Draw a new mask in each call.")
        mistakes = [("y", x * kept, "Scale up what is kept, so that the mean of y stays that of x.")]
        compare(
            y, {"y": x * kept / (1 - p)}, mistakes, "A value is kept with chance 1 - p. Which factor makes up for it?"
        )


@exercise(7, (*AUTOGRAD, "minidl.layers.dropout."))
def dropout_backward(answer):
    for p in (0.2, 0.6 + minidl.rand(()).item() / 5):
        x, dy = normal(10, 20).requires_grad_(), normal(10, 20)
        y = F.dropout(x, p)
        (dx,) = grad(y, x, dy)
        mistakes = [("dx", dx * (1 - p), "The forward pass also scaled what it kept.")]
        mistakes += [("dx", dy / (1 - p), "A value that was dropped did not move the loss.")]
        compare(on_copies(answer, dy, y != 0, p), {"dx": dx}, mistakes, "The op was a product. What multiplied x?")
