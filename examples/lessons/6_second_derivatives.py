# %% [markdown]
# # 6. Second derivatives, and why normalization helps
#
# The rules of the backward pass are tensor ops themselves. With `create_graph=True` they go on the tape, and the
# gradient can be differentiated again.

# %%
import numpy as np
from checker import Exercises, variable

import minidl
from minidl import layers as nn
from minidl.autograd import Function, grad
from minidl.autograd.functional import hessian, hvp
from minidl.layers import functional as F

minidl.manual_seed(6)
x = minidl.tensor(2.0, requires_grad=True)
(slope,) = grad(x**3, x, create_graph=True)
(curvature,) = grad(slope, x)
print(f"x^3 at 2 has slope {slope:g} and curvature {curvature:g}")

# %% [markdown]
# ## Curvature limits the learning rate
#
# On the parabola $L = \lambda w^2 / 2$, a step of size $\eta$ multiplies $w$ by $1 - \eta \lambda$. That converges only
# if $\eta < 2 / \lambda$. With many weights, the second derivatives form a matrix, the *Hessian*, and each of its
# eigenvalues is the $\lambda$ of one direction. The steepest direction limits the step, and the flattest then crawls.
# Their ratio, the *condition number*, says roughly how many steps you will need.
#
# We fit the same targets twice: from raw features with unequal means and spreads, and from standardized ones.

# %%
raw = minidl.randn(200, 2).double() * minidl.tensor([1.0, 10.0]) + minidl.tensor([5.0, 20.0])
targets = raw @ minidl.tensor([2.0, -0.3]).double() + 1
standardized = (raw - raw.mean(0)) / raw.std(0)


def fit(features):
    def loss(w):
        return ((features @ w[:2] + w[2] - targets) ** 2).mean()

    w = minidl.zeros(3).double().requires_grad_()
    flattest, *_, steepest = np.linalg.eigvalsh(hessian(loss, w).numpy())
    for _ in range(20):
        w = (w - grad(loss(w), w)[0] / steepest).detach().requires_grad_()
    return f"condition number {steepest / flattest:8.1f}, loss after 20 steps {loss(w):.2g}"


print("raw:         ", fit(raw))
print("standardized:", fit(standardized))

# %% [markdown]
# ## In a deep network
#
# Each layer's input is the output of the last, so standardizing the data once is not enough. A norm layer does it again
# at each depth. Here is one training step of an eight-layer network, without and with batch norm.

# %%
data = minidl.data.load("sample").train
images, labels = minidl.tensor(data.images[:128]).flatten(1) / 255, minidl.tensor(data.labels[:128])


def one_step(normalized):
    layers = []
    for width in [784] + [64] * 6:
        layers += [nn.Linear(width, 64, bias=False), *([nn.BatchNorm1d(64)] if normalized else []), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(64, 10, bias=False))
    optimizer = minidl.optim.SGD(model.parameters(), lr=0.1)
    with minidl.Tape() as tape:
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return tape


one_step(normalized=False).plot_layers("6_plain.png")

# %%
one_step(normalized=True).plot_layers("6_normalized.png")

# %% [markdown]
# Without the norm, the outputs shrink at each layer on the way forward, the gradients shrink on the way back, and the
# weights barely move. With it, the outputs stay near 1 and every layer learns. Careful initial weights can set the
# sizes right at the start, but the norm keeps them so as the weights change.
#
# It also makes the loss blind to the size of the weights before it. Doubling them halves the gradient and quarters the
# curvature, so a layer whose weights grow too fast slows itself down:

# %%
weights, direction = variable(2, 3), variable(2, 3)


def normalized_loss(w):
    return (F.batch_norm(raw @ w, None, None, training=True).sum(1) - targets).square().mean()


for scale in (1, 2, 4):
    w = scale * weights
    value, bend = hvp(normalized_loss, w, direction)
    print(f"weights x {scale}: loss {value:.3f}, gradient {grad(normalized_loss(w), w)[0].norm():.4f}", end=", ")
    print(f"curvature {(bend * direction).sum():.4f}")

# %% [markdown]
# ## Exercises

# %%
exercises = Exercises(6)


def hessian_times(f, w, v):
    """H @ v for the Hessian H of the scalar f at w, from two calls of `grad` and without ever making H."""
    raise NotImplementedError


exercises.check(hessian_times)


# %%
def largest_stable_rate(features):
    """The learning rate above which descent on mean((features @ w - targets) ** 2) diverges. Derive H on paper."""
    raise NotImplementedError


exercises.check(largest_stable_rate)


# %%
class Cube(Function):
    """y = x ** 3. Write a `backward` that can be differentiated again: use tensor ops on x and dy, and no detach()."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, dy):
        raise NotImplementedError


exercises.check(Cube)

# %%
exercises.report()
