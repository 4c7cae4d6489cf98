# %% [markdown]
# # 5. Batch norm, forward and backward
#
# Batch norm gives each feature mean 0 and variance 1 over the $N$ samples of a batch:
#
# $$\mu = \text{mean}(x), \quad c = x - \mu, \quad v = \text{mean}(c^2), \quad s = \sqrt{v + \epsilon}, \quad y = c/s.$$
#
# The mean and the variance depend on $x$ too, so each sample's gradient depends on all the others. The picture shows
# one feature. There are two ways from $x$ to $c$, and two from $c$ to $y$, which makes four paths. Find them.

# %%
from checker import Exercises, variable

import minidl
from minidl import layers as nn
from minidl.autograd import grad

minidl.manual_seed(5)
EPS, MOMENTUM = 1e-5, 0.1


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
tape.plot("5_batch_norm.png")

# %% [markdown]
# One of the four carries nothing. The path through both $\mu$ and $v$ adds up the centered values, and their sum is 0.
# That leaves three: the direct one, one through the mean, and one through $s$.
#
# ## What the gradient cannot do
#
# Shifting a feature does not change $y$, so the gradient has no part along a shift. Nor, but for $\epsilon$, does
# stretching it, so the gradient has almost no part along $y$.

# %%
x, dy = variable(8, 3), variable(8, 3)
*_, y = stages(x)
(dx,) = grad(y, x, dy)
print("along a shift:  ", dx.sum(0).detach())
print("along a stretch:", (dx * y).sum(0).detach())

# %% [markdown]
# A bias just before batch norm is such a shift. It gets no gradient, which is why that layer is given `bias=False`.
#
# ## When there is no batch
#
# A prediction should not depend on what else is in its batch, and one sample has no variance at all. So in training,
# the layer also keeps a *running* mean and variance, and in evaluation it normalizes by those. Each training batch
# moves them a little, by the share `MOMENTUM`:
#
# $$\text{running} \leftarrow (1 - \text{momentum}) \cdot \text{running} + \text{momentum} \cdot \text{batch}.$$
#
# The running variance estimates that of all the data, so it takes in the batch's *unbiased* variance, which divides by
# $N - 1$. The $v$ that normalizes the batch divides by $N$.

# %%
norm = nn.BatchNorm1d(1)
for batch in range(1, 41):
    norm(minidl.randn(64, 1) * 3 + 10)  # the true mean is 10, and the true variance 9
    if batch in (1, 10, 40):
        print(f"after {batch:2} batches: mean {norm.running_mean.item():.2f}, variance {norm.running_var.item():.2f}")
print("13 in evaluation:", norm.eval()(minidl.tensor([[13.0]])).item())

# %% [markdown]
# ## Exercises
#
# Each x is (N, D). Use tensor ops and `stages`, and none of minidl's norms.

# %%
exercises = Exercises(5)


def batch_norm_forward(x, running_mean, running_var, weight, bias, training):
    """The whole layer: normalize, times weight, plus bias. Return (y, running_mean, running_var) for the next call."""
    raise NotImplementedError


exercises.check(batch_norm_forward)

# %% [markdown]
# For the backward pass, undo `stages` a line at a time, last line first. A broadcast becomes a sum, a mean becomes a
# broadcast divided by $N$, and a value that was used twice gets two terms.
#
# When that is right, simplify it on paper, with $y$ for $c/s$. It fits on one line, with a term for each of the three
# paths. That form needs only two sums over the batch, which is why fast kernels use it.


# %%
def batch_norm_backward(dy, x):
    """y is the last result of stages(x). Return dx."""
    raise NotImplementedError


exercises.check(batch_norm_backward)


# %%
def affine_backward(dy, x, weight, bias):
    """y = batch_norm(x) * weight + bias. Return (dx, dweight, dbias). You may call your batch_norm_backward."""
    raise NotImplementedError


exercises.check(affine_backward)


# %%
def layer_norm_backward(dy, x):
    """As batch norm, but each row of x is normalized over its own D features. Return dx."""
    raise NotImplementedError


exercises.check(layer_norm_backward)


# %%
def rms_norm_backward(dy, x):
    """y = x / sqrt(mean(x * x) + EPS), with the mean over each row. Return dx. Which of the three paths is gone?"""
    raise NotImplementedError


exercises.check(rms_norm_backward)

# %%
exercises.report()
