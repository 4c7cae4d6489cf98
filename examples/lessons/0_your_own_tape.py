# %% [markdown]
# # 0. A tape of your own
#
# To train a network, we need the slope of its loss with respect to every weight. In this lesson you build the machine
# that finds them, from plain Python numbers. It has three parts:
#
# 1. Each op remembers its inputs, and has a *rule* that hands a slope back to them. These records are the *tape*.
# 2. The records are put in order, from the loss back to the weights.
# 3. Each value adds up what its users hand back.
#
# Replace each `raise` line and run its cell. A check then tells you whether it is right, and if not, why.
#
# ## A number that remembers
#
# The *gradient* of a value is the slope of the loss $L$ with respect to it. If an op made $y$ from $a$, the chain rule
# says
#
# $$\frac{\partial L}{\partial a} = \frac{\partial L}{\partial y} \, \frac{\partial y}{\partial a}.$$
#
# A rule gets the first factor, as `dy`, and returns this product for each input. A sum has slope 1 in both of its
# inputs, so the rule of `add` hands `dy` to both.

# %%
import itertools
import math
import random

from checker import Exercises

import minidl

exercises = Exercises(0)
clock = itertools.count()


class Value:
    def __init__(self, data, inputs=(), rule=None):
        self.data = data
        self.grad = 0.0
        self.inputs = inputs  # the Values that it was made from
        self.rule = rule  # takes dy, and returns a tuple with a gradient for each input
        self.number = next(clock)  # a newer Value has a higher number

    def __add__(self, other):
        return add(self, other)

    def __mul__(self, other):
        return mul(self, other)


def add(a, b):
    return Value(a.data + b.data, (a, b), lambda dy: (dy, dy))


total = Value(2.0) + Value(3.0)
print(total.data, total.rule(10.0))

# %% [markdown]
# ## Two more ops
#
# Write them as `add` is written. The slope of $y = \tanh x$ is $1 - y^2$.


# %%
def mul(a, b):
    """a * b, as a new Value."""
    raise NotImplementedError


exercises.check(mul)


# %%
def tanh(x):
    """math.tanh of x, as a new Value."""
    raise NotImplementedError


exercises.check(tanh)

# %% [markdown]
# ## The order
#
# A Value's rule may run only when its gradient is complete, which is after all its users have had their turn. Take
# `h = a * b` and `loss = h + tanh(h)`. Going back from the loss, you meet `h` before `tanh(h)`, and that is too early.
#
# There is an easy way out: whatever used a Value was made after it.


# %%
def users_first(loss):
    """A list of `loss` and every Value that it came from. Each is there once, and before all of its inputs."""
    raise NotImplementedError


exercises.check(users_first)

# %% [markdown]
# ## The backward pass
#
# The loss's own gradient is 1. Then each Value in turn gives its gradient to its rule, and each of its inputs takes
# what the rule returns for it. A Value with two users moves the loss in two ways, and those add up.


# %%
def backward(loss):
    """Fill in the `grad` of every Value that `loss` came from. A Value without inputs has no rule."""
    raise NotImplementedError


exercises.check(backward)

# %% [markdown]
# ## Downhill
#
# A small step against the gradient lowers the loss.


# %%
def descend(weights, rate):
    """Move each weight's `data` against its gradient, by `rate` times that. Leave it ready for the next pass."""
    raise NotImplementedError


exercises.check(descend)
is_built = all(exercises.solved.values())

# %% [markdown]
# ## Against minidl
#
# The next two cells run once all five are right. Here is a network with two inputs, four hidden units and one output,
# and its squared error on XOR, which no straight line can fit. The same code runs on your Values and on minidl's
# tensors.

# %%
XOR = [((-1, -1), -1), ((-1, 1), 1), ((1, -1), 1), ((1, 1), -1)]


def network(weights, x, number, tanh):
    output, *rest = weights
    for w1, w2, bias, outgoing in zip(rest[0::4], rest[1::4], rest[2::4], rest[3::4], strict=True):
        output = output + outgoing * tanh(w1 * number(x[0]) + w2 * number(x[1]) + bias)
    return output


def squared_error(weights, number, tanh):
    loss = number(0.0)
    for x, target in XOR:
        error = network(weights, x, number, tanh) + number(-target)
        loss = loss + error * error
    return loss


random.seed(0)
start = [random.uniform(-1, 1) for _ in range(17)]
if is_built:
    yours = [Value(w) for w in start]
    theirs = [minidl.tensor(w, dtype=minidl.float64, requires_grad=True) for w in start]
    backward(squared_error(yours, Value, tanh))
    squared_error(theirs, float, minidl.tanh).backward()
    agree = [math.isclose(a.grad, b.grad.item()) for a, b in zip(yours, theirs, strict=True)]
    print(f"{sum(agree)} of {len(agree)} gradients agree with minidl's")

# %% [markdown]
# ## Train it

# %%
if is_built:
    weights = [Value(w) for w in start]
    for step in range(101):
        loss = squared_error(weights, Value, tanh)
        backward(loss)
        descend(weights, 0.05)
        if step % 25 == 0:
            print(f"step {step:3}: loss {loss.data:.4f}")
    print("XOR:", [round(network(weights, x, Value, tanh).data, 1) for x, _ in XOR])

# %% [markdown]
# ## The real one
#
# minidl's engine is what you have just written, on arrays instead of numbers.
#
# | yours | minidl's | in |
# |---|---|---|
# | a Value's `data` and `grad` | `Tensor` | `minidl/tensor/core.py` |
# | its `inputs`, `rule` and `number` | `Node` | `minidl/tensor/core.py` |
# | making a Value, in each op | `apply` | `minidl/tensor/primitive.py` |
# | `mul`, with its rule | `mul` | `minidl/ops/elementwise.py` |
# | `users_first` | `nodes_to_visit` | `minidl/tensor/backward.py` |
# | `backward` | `chain_rule` | `minidl/tensor/backward.py` |
# | `descend` | `SGD` | `minidl/optim/sgd.py` |
#
# It keeps the record apart from the data, so that a large array can be freed when no rule needs it. And a gradient may
# need a sum to get its input's shape, which is the subject of lesson 2. Here are your pieces, in the real engine:

# %%
w = minidl.tensor(3.0, requires_grad=True)
node = (w * w).tanh().grad_fn
print(node, "is number", node.number, "and has the inputs", node.inputs)
print(node.inputs[0], "is number", node.inputs[0].number, "and has the inputs", node.inputs[0].inputs)

# %%
exercises.report()
