# %% [markdown]
# # 3. Softmax cross-entropy by hand
#
# A classifier gives each class a score $z_k$. Softmax turns the scores into probabilities, and the loss is the surprise
# at the true class $c$:
#
# $$p_k = \frac{e^{z_k}}{\sum_j e^{z_j}}, \qquad L = -\log p_c = \log \sum_j e^{z_j} - z_c.$$
#
# First we let the tape differentiate it, op by op.

# %%
from checker import Exercises, variable

import minidl
from minidl import layers as nn
from minidl.autograd import Function, gradcheck

minidl.manual_seed(3)
z = minidl.tensor([2.0, 1.0, -1.0], requires_grad=True)
with minidl.Tape() as tape:
    p = z.exp() / z.exp().sum()
    loss = -p[1].log()
z.name, p.name, loss.name = "z", "p", "loss"
loss.backward()
print(tape)

# %% [markdown]
# Compare the gradient of `z` with the value of `p`. They are equal, but for 1 less at the true class. The second form
# of $L$ shows why: the slope of $\log \sum_j e^{z_j}$ in $z_k$ is $p_k$, and that of $-z_c$ is $-1$ at $k = c$. So
#
# $$dz = p - \text{onehot}(c).$$
#
# ## Why do it by hand?
#
# The formula is shorter than the tape's route, and it is safer. In float32, $e^{89}$ is already too large:

# %%
try:
    with minidl.detect_anomaly():
        large = minidl.tensor([100.0, 99.0, 97.0])
        p = large.exp() / large.exp().sum()
except RuntimeError as error:
    print(error)

# %% [markdown]
# ## One op for the whole loss
#
# For a batch, the loss is the mean over $N$ samples, so each sample's gradient is divided by $N$. The targets are rows
# of probabilities: one-hot for now. They need no gradient, so `backward` returns None for them.


# %%
class CrossEntropy(Function):
    @staticmethod
    def forward(ctx, z, targets):
        log_p = z.log_softmax(1)  # safe from overflow: the first exercise asks how
        ctx.save_for_backward(log_p.exp(), targets)
        return -(targets * log_p).sum() / len(z)

    @staticmethod
    def backward(ctx, dy):
        p, targets = ctx.saved_tensors
        return dy * (p - targets) / len(p), None


onehot = minidl.eye(3).double()[[0, 2, 1, 2]]
print(gradcheck(CrossEntropy.apply, [variable(4, 3), onehot]))

# %% [markdown]
# It is checked, so we can train with it: one linear layer, on the Fashion-MNIST sample that comes with minidl. Guessing
# would get a tenth right.

# %%
data = minidl.data.load("sample")
images, test_images = (minidl.tensor(part.images).flatten(1) / 255 - 0.3 for part in (data.train, data.test))
targets = minidl.eye(10)[minidl.tensor(data.train.labels)]

model = nn.Linear(784, 10)
optimizer = minidl.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(5):
    for batch in minidl.randperm(len(images)).split(100):
        optimizer.zero_grad()
        CrossEntropy.apply(model(images[batch]), targets[batch]).backward()
        optimizer.step()
    right = model(test_images).argmax(1) == minidl.tensor(data.test.labels)
    print(f"epoch {epoch + 1}: test accuracy {right.float().mean():.1%}")

# %% [markdown]
# ## Exercises

# %%
exercises = Exercises(3)


def safe_log_softmax(z):
    """log(softmax) of each row of z (N, K), from exp, log, sum and amax. It must survive scores of 1000."""
    raise NotImplementedError


exercises.check(safe_log_softmax)


# %%
def softmax_backward(dy, z):
    """p = z.softmax(1), with no loss after it. Return dz. Each score moves every probability in its row."""
    raise NotImplementedError


exercises.check(softmax_backward)


# %%
class TemperedCrossEntropy(Function):
    """The cross-entropy of z / temperature. Write `backward`; then try it in the training loop above."""

    @staticmethod
    def forward(ctx, z, targets, temperature):
        log_p = (z / temperature).log_softmax(1)
        ctx.save_for_backward(log_p.exp(), targets)
        ctx.temperature = temperature
        return -(targets * log_p).sum() / len(z)

    @staticmethod
    def backward(ctx, dy):
        raise NotImplementedError


exercises.check(TemperedCrossEntropy)

# %%
exercises.report()
