# %% [markdown]
# # 1. The chain rule on the tape
#
# Training needs the slope of one number, the loss, with respect to every weight. minidl gets them all in two passes.
# The forward pass computes the loss and notes each op on a *tape*. The backward pass reads the tape from its end.
#
# We start with one neuron, $h = \tanh(wx + b)$, and the loss $L = (h - x)^2$.

# %%
from checker import Exercises

import minidl

x = minidl.tensor(2.0, requires_grad=True)
w = minidl.tensor(-0.5, requires_grad=True)
b = minidl.tensor(1.5, requires_grad=True)

with minidl.Tape() as tape:
    h = (w * x + b).tanh()
    loss = (h - x) ** 2

x.name, w.name, b.name, h.name, loss.name = "x", "w", "b", "h", "loss"
print(tape)

# %% [markdown]
# ## One step at a time
#
# The *gradient* of a value $v$ is $\partial L / \partial v$. The loss's own is 1. If an op made $y$ from $a$, the chain
# rule says
#
# $$\frac{\partial L}{\partial a} = \frac{\partial L}{\partial y} \, \frac{\partial y}{\partial a}.$$
#
# The first factor comes in from later ops, and the code calls it `dy`. The second concerns this op alone. So an op
# needs only a short *rule*, and knows nothing of the rest of the program. Here are the engine's own rules at work.
# Each line has the rule in names, then in numbers. Cover its end, and work it out from the table above.

# %%
for step in tape.steps(loss):
    print(*step.formulas, sep="\n")

# %% [markdown]
# `x` was used twice, so it has two lines with `+=`: one from `sub` and one from `mul`. Its gradient is their sum.
# That is why the tape is read newest first: by a value's turn, all its users have reported. `print(step)` also shows
# the code of each rule.
#
# The next cell makes a page of the same steps. A notebook shows it, and a script saves it in the current folder, for
# you to open in a browser. Click on it, and use the arrow keys.

# %%
print("x.grad =", x.grad)
tape.page("1_backward.html")

# %% [markdown]
# ## Is it true?
#
# A slope can also be measured: nudge $w$ both ways and see how far the loss moves. That takes two forward passes for
# *each* weight, where one backward pass serves them all. So we measure to check, and never to train.


# %%
def loss_at(w):
    return ((w * 2.0 + 1.5).tanh() - 2.0) ** 2


start, nudge = minidl.tensor(-0.5).double(), 1e-6
print(f"measured {(loss_at(start + nudge) - loss_at(start - nudge)) / (2 * nudge):.5f}, tape {w.grad:.5f}")

# %% [markdown]
# ## Downhill
#
# A small step against the gradient lowers the loss. `backward()` runs all the steps above, and *adds* to `.grad`, so
# we clear that first. The update is no part of the loss, so it stays off the tape.

# %%
for _ in range(5):
    loss = loss_at(w)
    w.grad = None
    loss.backward()
    with minidl.no_grad():
        w -= 0.1 * w.grad
    print(f"loss {loss:.4f}")

# %% [markdown]
# ## Exercises
#
# Write each rule with tensor ops and no `backward()`. It gets `dy` and the op's inputs, and returns a gradient for
# each input. Replace the `raise` line and run the cell. The check tries it on random inputs, and refuses an
# answer that has minidl do the exercise.

# %%
exercises = Exercises(1)


def sigmoid_backward(dy, x):
    """y = 1 / (1 + exp(-x)). Return dx. You may call x.sigmoid()."""
    raise NotImplementedError


exercises.check(sigmoid_backward)


# %%
def divide_backward(dy, a, b):
    """y = a / b. Return (da, db)."""
    raise NotImplementedError


exercises.check(divide_backward)


# %%
def used_twice_backward(dy, x):
    """y = x * sin(x). Draw its tape on paper: x is used twice. Return dx."""
    raise NotImplementedError


exercises.check(used_twice_backward)

# %%
exercises.report()
