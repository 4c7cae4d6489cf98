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


def own_dyt(lib, width):
    class OwnDyT(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = lib.nn.Parameter(lib.ones(width)), lib.nn.Parameter(lib.zeros(width))
            self.alpha = lib.nn.Parameter(lib.full((1,), 0.5))

        def forward(self, x):
            return lib.tanh(self.alpha * x) * self.weight + self.bias

    return OwnDyT()


def built_in_layer_norm(lib, width):
    return lib.nn.LayerNorm(width)


def transformer(lib, norm, text):
    """Four blocks of width 128 on 64 tokens: a causal model of 65 characters, or a classifier of 32x32 images."""
    nn, F = lib.nn, lib.nn.functional

    class Block(nn.Module):
        def __init__(self, width=128):
            super().__init__()
            self.norm1, self.norm2 = norm(lib, width), norm(lib, width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

        def forward(self, x):
            n, t, c = x.shape
            q, k, v = (part.view(n, t, 4, c // 4).transpose(1, 2) for part in self.qkv(self.norm1(x)).split(c, dim=2))
            y = F.scaled_dot_product_attention(q, k, v, is_causal=text)
            x = x + self.out(y.transpose(1, 2).reshape(n, t, c))
            return x + self.mlp(self.norm2(x))

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(65, 128) if text else nn.Conv2d(3, 128, 4, 4)
            self.position = nn.Parameter(0.02 * lib.randn(1, 64, 128))
            self.blocks = nn.Sequential(*(Block() for _ in range(4)), norm(lib, 128))
            self.head = nn.Linear(128, 65 if text else 10)

        def forward(self, x):
            x = self.embed(x) if text else self.embed(x).flatten(2).transpose(1, 2)
            x = self.blocks(x + self.position)
            return self.head(x.flatten(0, 1) if text else x.mean(1))

    return Transformer()


def characters(lib):
    """A model of the next character as a course writes it: tiny tensors, and no layers."""
    nn = lib.nn

    class Characters(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(lib.randn(65, 10))
            self.gain, self.shift = nn.Parameter(lib.ones(1, 200)), nn.Parameter(lib.zeros(1, 200))
            self.w1, self.w2 = nn.Parameter(0.2 * lib.randn(30, 200)), nn.Parameter(0.05 * lib.randn(200, 65))

        def forward(self, x):
            h = self.table[x].view(len(x), -1) @ self.w1
            h = self.gain * (h - h.mean(0, keepdim=True)) / h.std(0, keepdim=True) + self.shift
            return h.tanh() @ self.w2

    return Characters()
