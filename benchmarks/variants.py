"""Models around the four workloads, which look for speed that holds only in the easy cases.

Each function takes `torch` or `minidl`.
"""

from benchmarks.workloads import build


def cnn_class(lib, norm):
    """`cnn` as most people write it: a class, with `norm(lib, channels)` for its norms."""
    nn, F = lib.nn, lib.nn.functional

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.norm1 = nn.Conv2d(1, 32, 3, padding=1, bias=False), norm(lib, 32)
            self.conv2, self.norm2 = nn.Conv2d(32, 64, 3, padding=1, bias=False), norm(lib, 64)
            self.fc1, self.fc2 = nn.Linear(3136, 128), nn.Linear(128, 10)

        def forward(self, x):
            x = F.max_pool2d(F.relu(self.norm1(self.conv1(x))), 2)
            x = F.max_pool2d(F.relu(self.norm2(self.conv2(x))), 2)
            return self.fc2(F.relu(self.fc1(x.flatten(1))))

    return Net()


def built_in_batch_norm(lib, channels):
    return lib.nn.BatchNorm2d(channels)


def own_batch_norm(lib, channels):
    """Batch norm in plain tensor ops, with running statistics."""

    class OwnBatchNorm(lib.nn.Module):
        def __init__(self, shape):
            super().__init__()
            self.weight, self.bias = lib.nn.Parameter(lib.ones(shape)), lib.nn.Parameter(lib.zeros(shape))
            self.register_buffer("mean", lib.zeros(shape))
            self.register_buffer("var", lib.ones(shape))

        def forward(self, x):
            mean, var = self.mean, self.var
            if self.training:
                mean = x.mean((0, 2, 3), keepdim=True)
                var = ((x - mean) ** 2).mean((0, 2, 3), keepdim=True)
                with lib.no_grad():
                    self.mean.mul_(0.9).add_(0.1 * mean)
                    self.var.mul_(0.9).add_(0.1 * var)
            return (x - mean) / lib.sqrt(var + 1e-5) * self.weight + self.bias

    return OwnBatchNorm((1, channels, 1, 1))


def own_l1_norm(lib, channels):
    """A layer norm that divides by the mean absolute deviation."""

    class OwnL1Norm(lib.nn.Module):
        def __init__(self, shape):
            super().__init__()
            self.weight, self.bias = lib.nn.Parameter(lib.ones(shape)), lib.nn.Parameter(lib.zeros(shape))

        def forward(self, x):
            x = x - x.mean((1, 2, 3), keepdim=True)
            return x / (x.abs().mean((1, 2, 3), keepdim=True) + 1e-5) * self.weight + self.bias

    return OwnL1Norm((1, channels, 1, 1))


def cnn_with(lib, make_norm):
    """`cnn` with `make_norm(nn, shape)` in place of each batch norm."""
    model = build(lib.nn, "cnn")
    model[1], model[5] = make_norm(lib.nn, (32, 28, 28)), make_norm(lib.nn, (64, 14, 14))
    return model


def stack(lib, width, size=3, stride=1, groups=1):
    """A stem, then three convolutions of one kind with biases and ReLUs, for 32x32 colour images."""
    nn = lib.nn
    layers = [nn.Conv2d(3, width, 3, padding=1), nn.ReLU()]
    for _ in range(3):
        layers += [nn.Conv2d(width, width, size, stride, size // 2, groups=groups), nn.ReLU()]
    return nn.Sequential(*layers, nn.AvgPool2d(32 // stride**3), nn.Flatten(), nn.Linear(width, 10))
