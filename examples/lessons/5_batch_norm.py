# %% [markdown]
# # 5. Batch norm's backward pass, staged and then fused
#
# Batch norm gives each feature mean 0 and variance 1 over the $N$ samples of a batch:
#
# $$\mu = \text{mean}(x), \quad c = x - \mu, \quad v = \text{mean}(c^2), \quad s = \sqrt{v + \epsilon}, \quad y = c/s.$$
#
# The mean and the variance depend on $x$ too. So $x$ reaches $y$ along three paths, and each sample's gradient depends
# on all the others. Find the paths in the picture, which shows one feature.

# %%
from checker import Exercises, variable

import minidl
from minidl.autograd import grad
from minidl.layers import functional as F

minidl.manual_seed(5)
EPS = 1e-5


def stages(x):
    mean = x.mean(0)
    c = x - mean
    v = (c * c).mean(0)
    s = (v + EPS).sqrt()
    y = c / s
    x.name, mean.name, c.name, v.name, s.name, y.name = "x", "mean", "c", "v", "s", "y"
    return c, s, y


with minidl.Tape() as tape:
    *_, y = stages(minidl.tensor([1.0, 2.0, 6.0], requires_grad=True))
y.backward(minidl.tensor([1.0, 0.0, 0.0]))
tape.plot("5_batch_norm.png", fold=True)

# %% [markdown]
# ## Staged
#
# Undo the forward pass a line at a time, last line first. A broadcast becomes a sum, a mean becomes a broadcast divided
# by $N$, and a value that was used twice gets two terms.


# %%
def staged_backward(dy, x):
    c, s, _ = stages(x)
    dc = dy / s  # y = c / s
    ds = (-dy * c / s**2).sum(0)  # s was broadcast over the batch
    dv = ds / (2 * s)  # s = sqrt(v + eps)
    dc = dc + 2 * c * dv / len(x)  # v = mean(c * c), the second use of c
    dmean = -dc.sum(0)  # c = x - mean
    return dc + dmean / len(x)  # mean = mean(x), the second use of x


x, dy = variable(8, 3), variable(8, 3)
(expected,) = grad(F.batch_norm(x, None, None, training=True, eps=EPS), x, dy)
print("staged, largest error:", (staged_backward(dy, x) - expected).abs().max().item())

# %% [markdown]
# ## Fused
#
# Put `ds` and `dv` into `dc`, and write $y$ for $c/s$. That gives $dc = (dy - y \, \text{mean}(dy \, y)) / s$.
# The last two lines subtract the mean of $dc$, and the mean of $y$ is 0. So
#
# $$dx = \frac{dy - \text{mean}(dy) - y \, \text{mean}(dy \, y)}{s}.$$
#
# There is one term for each path: direct, through the mean, and through the variance. It needs two sums over the batch
# and none of the values in between, which is why fast kernels use this form.


# %%
def fused_backward(dy, x):
    _, s, y = stages(x)
    return (dy - dy.mean(0) - y * (dy * y).mean(0)) / s


dx = fused_backward(dy, x)
print("fused, largest error:", (dx - expected).abs().max().item())

# %% [markdown]
# The formula takes two things out of `dy`. Shifting a feature does not change $y$, so the gradient has no part along a
# shift. Nor, but for $\epsilon$, does stretching it, so the gradient has almost no part along $y$.

# %%
print("along a shift:  ", dx.sum(0).detach())
print("along a stretch:", (dx * stages(x)[2]).sum(0).detach())

# %% [markdown]
# A bias just before batch norm is such a shift. It gets no gradient, which is why that layer is given `bias=False`.
#
# ## Exercises

# %%
exercises = Exercises()


def affine_backward(dy, x, weight, bias):
    """y = batch_norm(x) * weight + bias, for x (N, D). Return (dx, dweight, dbias). You may call fused_backward."""
    raise NotImplementedError


exercises.check_backward(
    affine_backward,
    lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True, eps=EPS),
    [variable(5, 3), variable(3), variable(3)],
    hint="Undo the add and the product first. The norm then gets dy * weight, and weight met the normalized x.",
)


# %%
def layer_norm_backward(dy, x):
    """As batch norm, but each row of x (N, D) is normalized over its own D features. Return dx."""
    raise NotImplementedError


exercises.check_backward(
    layer_norm_backward,
    lambda x: F.layer_norm(x, (4,), eps=EPS),
    [variable(3, 4)],
    hint="All three terms stay, but every mean, also in s and y, is now along axis 1.",
)


# %%
def rms_norm_backward(dy, x):
    """y = x / sqrt(mean(x * x) + EPS), with the mean over each row. Return dx. Which of the three paths is gone?"""
    raise NotImplementedError


exercises.check_backward(
    rms_norm_backward,
    lambda x: F.rms_norm(x, (4,), eps=EPS),
    [variable(3, 4)],
    hint="Keep the direct term and subtract the one through s. No mean was taken from x, so none is taken from dy.",
)

# %%
exercises.report()
