"""The CIFAR-10 speed run in PyTorch, to set beside examples/cifar10_speedrun.py, whose options it takes.

    python -m benchmarks.speedrun [--eager] --preset cpu

It starts from the example's weights and sees its batches, and is timed in the same way. PyTorch runs channels-last,
with torch.compile unless --eager is given, fused SGD and a fair allocator. On a GPU its weights are float16 and Muon
iterates in bfloat16, as in the published recipe.
"""

import math
import sys
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import minidl
from benchmarks.contenders import contender
from examples import cifar10_speedrun as example


class Net(nn.Module):
    """A twin of the example's `model`, with its weights."""

    def __init__(self, model, recipe):
        super().__init__()
        state = {key: torch.tensor(value.cpu().numpy()) for key, value in model.state_dict().items()}
        self.register_buffer("mean", state["mean"])
        self.register_buffer("std", state["std"])
        self.whiten, self.blocks = nn.Conv2d(3, 24, 2), nn.Sequential()
        for inputs, width in zip((24, *recipe.widths), recipe.widths, strict=False):
            first, second = (nn.Conv2d(n, width, 3, padding=1, bias=False) for n in (inputs, width))
            norms = [nn.BatchNorm2d(width, eps=1e-12, momentum=0.4) for _ in range(2)]
            self.blocks.append(nn.Sequential(first, nn.MaxPool2d(2), norms[0], nn.GELU(), second, norms[1], nn.GELU()))
        self.head = nn.Linear(recipe.widths[-1], len(state["head.weight"]), bias=False)
        self.to(recipe.device, state["mean"].dtype, memory_format=torch.channels_last).load_state_dict(state)
        for layer in self.modules():
            if layer is self.whiten or isinstance(layer, nn.BatchNorm2d):
                layer.weight.requires_grad = False
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.to(getattr(torch, recipe.dtype))

    def forward(self, images):
        x = ((images - self.mean) / self.std).to(self.head.weight.dtype)
        x = self.blocks(F.gelu(self.whiten(x)))
        return self.head(F.max_pool2d(x, 3).flatten(1)) / self.head.in_features


def from_minidl(images):
    return torch.from_dlpack(images.array).contiguous(memory_format=torch.channels_last)


def orthogonalized(x):
    x = x.bfloat16() if x.dtype == torch.float16 else x
    x = x / (x.norm() + 1e-7)
    for _ in range(3):
        square = x @ x.T
        x = torch.addmm(x, torch.addmm(square, square, square, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


def train(model, scores, recipe, data, steps):
    filters = {w: torch.zeros_like(w) for w in model.blocks.parameters() if w.ndim == 4}
    biases = [p for p in model.blocks.parameters() if p.ndim == 1 and p.requires_grad]
    rates = recipe.bias_lr, recipe.bias_lr, recipe.head_lr
    groups = [
        {"params": params, "lr": lr, "weight_decay": recipe.decay / lr}
        for params, lr in zip(([model.whiten.bias], biases, [model.head.weight]), rates, strict=True)
    ]
    sgd = torch.optim.SGD(groups, momentum=0.85, nesterov=True, fused=True)
    whitening_steps = math.ceil(example.WHITENING_SHARE * steps)
    for t, (images, labels) in zip(range(steps), data, strict=False):
        model.whiten.bias.requires_grad = t < whitening_steps
        model.zero_grad()
        targets = torch.from_dlpack(labels.array)
        loss = F.cross_entropy(scores(from_minidl(images)), targets, label_smoothing=0.2, reduction="sum")
        loss.backward()
        for group, lr, end in zip(sgd.param_groups, rates, (whitening_steps, steps, steps), strict=True):
            group["lr"] = lr * max(1 - t / end, 0)
        sgd.step()
        with torch.no_grad():
            for w, velocity in filters.items():
                velocity.mul_(0.6).add_(w.grad)
                change = orthogonalized(w.grad.add(velocity, alpha=0.6).flatten(1)).view(w.shape)
                w.mul_(math.sqrt(len(w)) / w.norm()).sub_(change, alpha=recipe.muon_lr * (1 - t / steps))
        yield loss.detach()


@torch.no_grad()
def predict(scores, recipe, images):
    def mirrored(x):
        return sum(scores(view.contiguous(memory_format=torch.channels_last)) for view in (x, x.flip(3)))

    results = []
    for x in from_minidl(images).split(recipe.batch_size):
        padded = F.pad(x, [1] * 4, "reflect")
        results.append(mirrored(x) / 4 + (mirrored(padded[..., :32, :32]) + mirrored(padded[..., 2:, 2:])) / 8)
    return torch.cat(results)


def run(recipe, data, seed=0, steps=None, compiled=True):
    original, batches = example.prepare(recipe, data, seed)
    model = Net(original, recipe)
    scores = torch.compile(model, dynamic=False) if compiled else model
    for _ in train(model, scores, recipe, batches, steps or recipe.steps(len(data.train))):
        pass
    model.eval()
    guesses = predict(scores, recipe, minidl.tensor(data.test.images, device=recipe.device)).argmax(1)
    return (guesses.cpu().numpy() == data.test.labels).mean()


def timed(pipe, compiled, *options):
    torch.set_num_threads(minidl.get_num_threads())
    torch.backends.cudnn.benchmark = True
    pipe.send(example.timed(partial(run, compiled=compiled), *options))


if __name__ == "__main__":
    if eager := "--eager" in sys.argv:
        sys.argv.remove("--eager")
    with contender(timed, not eager, *example.read_options(__doc__), is_peer=True) as pipe:
        accuracy, seconds = pipe.recv()
    print(f"{'PyTorch' if eager else 'torch.compile'}: test accuracy {accuracy:.2%} in {seconds:.2f} s")
