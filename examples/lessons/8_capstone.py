# %% [markdown]
# # 8. The capstone: a library of your own
#
# You write a tape for arrays, four layers and an optimizer, with NumPy alone. Then your library trains a convolutional
# network, which must get 83% of 1,000 new pictures of clothes right, after less than two minutes of training.
#
# Each stage is checked against minidl, and marked by itself. **If you are stuck on one, go on without it.** Add a line
# such as `from stand_ins import conv2d` below its check, and minidl does that part. The last check then still
# tells you your accuracy, but its mark needs every stage to be your own.
#
# ## An array that remembers
#
# This is lesson 0's `Value`, with a NumPy array as its data. Three ops are written for you, to show the pattern.

# %%
import itertools

import numpy as np
from checker import Exercises

exercises = Exercises(8)
clock = itertools.count()
EPS = 1e-5


class Array:
    def __init__(self, data, inputs=(), rule=None):
        self.data = data
        self.grad = None  # until something has been sent to it
        self.inputs = inputs  # the Arrays that it was made from
        self.rule = rule  # takes dy, and returns a tuple with a gradient for each input, in that input's shape
        self.number = next(clock)  # a newer Array has a higher number


def relu(x):
    return Array(np.maximum(x.data, 0), (x,), lambda dy: (dy * (x.data > 0),))


def flatten(x):
    return Array(x.data.reshape(len(x.data), -1), (x,), lambda dy: (dy.reshape(x.data.shape),))


def pool(x):
    """The mean of each 2 by 2 block of (N, C, H, W), where H and W are even."""
    y = sum(x.data[:, :, i::2, j::2] for i in (0, 1) for j in (0, 1)) / 4
    return Array(y, (x,), lambda dy: ((dy / 4).repeat(2, 2).repeat(2, 3),))


# %% [markdown]
# ## Stage 1: the tape
#
# As in lesson 0, go from the newest Array to the oldest. One thing is new: a rule may hand the very same array to two
# inputs, so `grad += ...` would change the gradients of both.


# %%
def backward(loss):
    """Fill in the `grad` of every Array that `loss` came from. Each starts as None, and `loss.data` is one number."""
    raise NotImplementedError


exercises.check(backward)

# %% [markdown]
# ## Stage 2: a linear layer
#
# Lesson 2 has its gradients. Let the shapes guide you: each gradient has the shape of its input.


# %%
def linear(x, w, b):
    """x @ w.T + b as a new Array, for x (N, D), w (K, D) and b (K,)."""
    raise NotImplementedError


exercises.check(linear)

# %% [markdown]
# ## Stage 3: a convolution
#
# $$y_{n,k,r,s} = \sum_{c,i,j} x_{n,c,r+i,s+j} \, w_{k,c,i,j}$$
#
# A Python loop over the pixels would take hours. Loop only over the taps $i$ and $j$. Each tap is a linear layer on
# the channels of a shifted slice of $x$, and `np.einsum(..., optimize=True)` can compute that.


# %%
def conv2d(x, w):
    """A new Array (N, K, H - kH + 1, W - kW + 1), for x (N, C, H, W) and w (K, C, kH, kW)."""
    raise NotImplementedError


exercises.check(conv2d)

# %% [markdown]
# ## Stage 4: batch norm
#
# This is lesson 5 for pictures. Each channel has one mean and one variance, over the samples and all their pixels.
# Always use the batch's own statistics. You need no running ones here, since you will test on one large batch.


# %%
def batch_norm(x, weight, bias):
    """(x - mean) / sqrt(var + EPS) * weight + bias as a new Array, for x (N, C, H, W), weight (C,) and bias (C,)."""
    raise NotImplementedError


exercises.check(batch_norm)

# %% [markdown]
# ## Stage 5: the loss
#
# As in lesson 3, it must stay finite when a score is in the thousands.


# %%
def softmax_loss(scores, labels):
    """The mean of -log softmax(scores)[label], as a new Array whose only input is `scores`, of shape (N, K).

    `labels` is a plain NumPy array of N class numbers.
    """
    raise NotImplementedError


exercises.check(softmax_loss)

# %% [markdown]
# ## Stage 6: Adam
#
# Use lesson 7's formulas, with $\beta_1 = 0.9$, $\beta_2 = 0.999$ and $\epsilon = 10^{-8}$.


# %%
def adam_step(weights, state, rate):
    """Change each weight's `data` by one step, and set its `grad` back to None.

    `state` is a dict that is empty at the first step. Keep in it what the next step needs.
    """
    raise NotImplementedError


exercises.check(adam_step)

# %% [markdown]
# ## Stage 7: train it
#
# Here is a network of your layers. Write its training loop. Five passes over the shuffled pictures, in batches of 50
# and at a rate of 0.01, are a good start. Lowering the rate toward the end gains another point or two.


# %%
def new_weights(rng):
    """The filters, gain and shift of two convolutions, and then the linear layer's matrix and bias."""
    first = rng.normal(0, 0.3, (8, 1, 3, 3)), np.ones(8), np.zeros(8)
    second = rng.normal(0, 0.1, (16, 8, 4, 4)), np.ones(16), np.zeros(16)
    last = rng.normal(0, 0.05, (10, 16 * 5 * 5)), np.zeros(10)
    return [Array(each.astype(np.float32)) for each in (*first, *second, *last)]


def network(weights, images):
    """An Array of scores (N, 10) for a NumPy array of images."""
    h = Array(images)
    for filters, gain, shift in (weights[0:3], weights[3:6]):
        h = pool(relu(batch_norm(conv2d(h, filters), gain, shift)))
    return linear(flatten(h), *weights[6:])


def classify(images, labels, test_images):
    """Train on images (4000, 1, 28, 28), from 0 to 1, and their labels. Return the class of each test image."""
    raise NotImplementedError


exercises.check(classify)

# %%
exercises.report()
