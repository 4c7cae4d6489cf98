# %% [markdown]
# # 2. Broadcasting and matmul
#
# With arrays, one fact carries most of the work: **a gradient has the shape of its tensor.** It holds one slope of the
# loss for each element.
#
# ## A broadcast forward is a sum backward
#
# Adding a row `b` to a matrix uses each element of `b` once in every row. In lesson 1, a value that was used twice got
# the sum of two gradients. So `b` gets a sum over the rows.

# %%
from checker import Exercises, variable

import minidl
from minidl.autograd import Function, gradcheck

minidl.manual_seed(2)
x = minidl.zeros(2, 3, requires_grad=True)
b = minidl.tensor([10.0, 20.0, 30.0], requires_grad=True)
x.name, b.name = "x", "b"
with minidl.Tape() as tape:
    y = x + b

dy = minidl.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])  # y is no scalar, so we supply its gradient
for step in tape.steps(y, dy):
    print(step)

# %% [markdown]
# The rule of `add` only returns `dy`. The engine does the sum, once for all ops, whenever a gradient is larger than its
# input. The reverse holds too: a sum forward is a broadcast backward.
#
# ## Matrix products
#
# For $Y = AB$, we have $Y_{ij} = \sum_k A_{ik} B_{kj}$. So $A_{ik}$ is used by every $Y_{ij}$ in row $i$, with slope
# $B_{kj}$. Writing $dA$ for the gradient of $A$, and summing over those uses:
#
# $$dA_{ik} = \sum_j dY_{ij} B_{kj}, \qquad\text{that is,}\qquad dA = dY B^\top, \qquad dB = A^\top dY.$$
#
# A `Function` puts an op of your own on the tape. `gradcheck` measures every slope and compares it with your rule.


# %%
class MatMul(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a @ b

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        return dy @ b.T, a.T @ dy


print(gradcheck(MatMul.apply, [variable(2, 3), variable(3, 4)]))

# %% [markdown]
# If you forget a formula, the shapes give it back: there is only one way to make (2, 3) from (2, 4) and (3, 4). With
# square matrices the shapes cannot help, and a wrong rule runs without complaint. `gradcheck` still sees it:


# %%
class CarelessMatMul(MatMul):
    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        return dy @ b, a.T @ dy


try:
    gradcheck(CarelessMatMul.apply, [variable(3, 3), variable(3, 3)])
except RuntimeError as error:
    print(error)

# %% [markdown]
# ## Exercises
#
# Here the sums are your job: return each gradient in its input's exact shape, without `sum_to_size`.
# `t.sum(0)` drops axis 0, and `t.sum(0, keepdim=True)` keeps it with length 1.

# %%
exercises = Exercises(2)


def scale_rows_backward(dy, x, scale):
    """y = x * scale, for x (N, D) and scale (N, 1). Return (dx, dscale)."""
    raise NotImplementedError


exercises.check(scale_rows_backward)


# %%
def linear_backward(dy, x, w, b):
    """y = x @ w.T + b, for x (N, D), w (K, D) and b (K,). Return (dx, dw, db)."""
    raise NotImplementedError


exercises.check(linear_backward)


# %%
def unbroadcast(gradient, shape):
    """Do the engine's sum yourself: bring any `gradient` back to the `shape` that was broadcast to it."""
    raise NotImplementedError


exercises.check(unbroadcast)

# %%
exercises.report()
