# %% [markdown]
# # 4. Convolution's backward pass
#
# A convolution slides a few weights, the *taps*, along its input: $y_i = \sum_k w_k x_{i+k}$. Read it a tap at a time,
# and it is a sum of shifted slices, each times one number. We know the rules for all of that.

# %%
from checker import Exercises, variable

import minidl
from minidl import layers as nn
from minidl.autograd import Function, gradcheck
from minidl.layers import functional as F

minidl.manual_seed(4)
x = minidl.tensor([1.0, 2.0, 4.0, 8.0, 16.0], requires_grad=True)
w = minidl.tensor([1.0, 10.0, 100.0], requires_grad=True)

y = w[0] * x[0:3] + w[1] * x[1:4] + w[2] * x[2:5]
y.backward(minidl.tensor([1.0, 2.0, 3.0]))
print("y  =", y.tolist())
print("dx =", x.grad.tolist())
print("dw =", w.grad.tolist())

# %% [markdown]
# The taps are powers of ten, so the digits of `dx` show where it came from. The middle input gets 123: `dy[0]` through
# the tap 100, `dy[1]` through the tap 10, and `dy[2]` through the tap 1. The inputs at the ends were used only once.
#
# $$dx_j = \sum_k w_k \, dy_{j-k}, \qquad dw_k = \sum_i dy_i \, x_{i+k}.$$
#
# Both are convolutions again. In $dx$, the index $k$ has a minus sign: the taps are *flipped*. A weight is shared by
# all positions, so $dw$ sums over them, like the broadcast bias in lesson 2.
#
# ## Images
#
# With channels, each tap is a matrix, from $C$ input channels to $K$ output channels. So a convolution is a matmul for
# each tap, and its backward pass is lesson 2's for each tap. Windows overlap, so `dx` adds up.


# %%
def taps(x, w):
    """For each tap: its index in w (K, C, kH, kW), and the index of the slice of x (N, C, H, W) that it meets."""
    rows, columns = x.shape[2] - w.shape[2] + 1, x.shape[3] - w.shape[3] + 1
    for i in range(w.shape[2]):
        for j in range(w.shape[3]):
            yield (..., i, j), (..., slice(i, i + rows), slice(j, j + columns))


def as_rows(images):
    """(N, C, H, W) -> (N * H * W, C): a row for each pixel."""
    return images.permute(0, 2, 3, 1).flatten(0, 2)


def as_images(rows, like):
    """The reverse, with the N, H and W of `like`."""
    return rows.reshape(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2)


class Conv(Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return sum(as_images(as_rows(x[window]) @ w[tap].T, x[window]) for tap, window in taps(x, w))

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        dx, dw = minidl.zeros_like(x), minidl.zeros_like(w)
        for tap, window in taps(x, w):
            dx[window] += as_images(as_rows(dy) @ w[tap], dy)
            dw[tap] = as_rows(dy).T @ as_rows(x[window])
        return dx, dw


x, w = variable(2, 2, 4, 5), variable(3, 2, 2, 3)
print("largest difference from F.conv2d:", (Conv.apply(x, w) - F.conv2d(x, w)).abs().max().item())
print("gradcheck:", gradcheck(Conv.apply, [x, w]))

# %% [markdown]
# minidl's own convolution lays all the taps side by side and does one large matmul, but the sums are these.
#
# ## A whole network
#
# Nothing new happens in a CNN. Its tape is longer, so the picture folds each layer into one box, with its
# parameters above it.

# %%
model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 13 * 13, 10))
data = minidl.data.load("sample").train
images, labels = minidl.tensor(data.images[:16]) / 255, minidl.tensor(data.labels[:16])
print(minidl.explain.summary(model, images))

with minidl.Tape() as tape:
    loss = F.cross_entropy(model(images), labels)
images.name, labels.name, loss.name = "images", "labels", "loss"
loss.backward()
tape.plot("4_cnn.png")

# %% [markdown]
# ## Exercises

# %%
exercises = Exercises(4)


def input_gradient(dy, w):
    """dx for y = F.conv2d(x, w), as one call of F.conv2d with no loop. Use w.flip, w.transpose and `padding`."""
    raise NotImplementedError


exercises.check(input_gradient)


# %%
def strided_backward(dy, x, w):
    """y[i] = sum of w[k] * x[2 * i + k] over k, for vectors x and w. Return (dx, dw)."""
    raise NotImplementedError


exercises.check(strided_backward)


# %%
def max_pool_backward(dy, x):
    """y[i] = max(x[2 * i], x[2 * i + 1]), for a vector x of even length with no ties. Return dx."""
    raise NotImplementedError


exercises.check(max_pool_backward)

# %%
exercises.report()
