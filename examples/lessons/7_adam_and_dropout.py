# %% [markdown]
# # 7. Adam and dropout
#
# ## One rate does not fit all weights
#
# Lesson 6 showed that the steepest direction limits the learning rate, and that the flattest then crawls. Adam gives
# each weight a rate of its own. It keeps running averages of the weight's gradient $g$ and of its square:
#
# $$m \leftarrow \beta_1 m + (1 - \beta_1) \, g, \qquad v \leftarrow \beta_2 v + (1 - \beta_2) \, g^2.$$
#
# Both start at 0, so at step $t = 1, 2, \ldots$ they are too small by the factor $1 - \beta^t$. Call them $\hat m$ and
# $\hat v$ once that is divided out. Then
#
# $$w \leftarrow w - \text{lr} \, \frac{\hat m}{\sqrt{\hat v} + \epsilon}.$$
#
# The size of the gradient cancels. Here is a valley that is 1,000 times steeper in one direction than in the other,
# with its lowest point at (0, 0).

# %%
from checker import Exercises

import minidl
from minidl import layers as nn

minidl.manual_seed(7)
BETA1, BETA2, EPS = 0.9, 0.999, 1e-8

for kind, lr in ((minidl.optim.SGD, 0.0009), (minidl.optim.Adam, 0.05)):  # SGD diverges above 0.001
    w = minidl.tensor([1.0, 1.0], requires_grad=True)
    optimizer = kind([w], lr=lr)
    for _ in range(100):
        optimizer.zero_grad()
        (1000 * w[0] ** 2 + w[1] ** 2).backward()
        optimizer.step()
    print(f"{kind.__name__:4} after 100 steps: ({w[0]:.3f}, {w[1]:.3f})")

# %% [markdown]
# ## Dropout
#
# A large network can learn its training set by heart. Dropout hinders that: in training, it sets each value to 0 with
# probability $p$, so no unit can rely on another. It scales up the rest, so that each value keeps its mean. In
# evaluation it then has nothing to do.
#
# To the tape, it is a product with a mask. The backward pass must use the same mask, so the tape saves it.

# %%
dropout = nn.Dropout(p=0.75)
x = minidl.ones(2, 4, requires_grad=True)
with minidl.Tape() as tape:
    y = dropout(x)
x.name, y.name = "x", "y"
y.backward(minidl.ones(2, 4))
print("in evaluation:", dropout.eval()(x).tolist())
tape.plot("7_dropout.png")

# %% [markdown]
# ## Exercises

# %%
exercises = Exercises(7)


def adam_step(w, gradient, m, v, t, lr):
    """Step number t, counted from 1. Return the new (w, m, v)."""
    raise NotImplementedError


exercises.check(adam_step)


# %%
def dropout_forward(x, p, training):
    """Return y. minidl.rand(x.shape) draws numbers between 0 and 1."""
    raise NotImplementedError


exercises.check(dropout_forward)


# %%
def dropout_backward(dy, kept, p):
    """`kept` is True where the forward pass kept the value. Return dx."""
    raise NotImplementedError


exercises.check(dropout_backward)

# %%
exercises.report()
