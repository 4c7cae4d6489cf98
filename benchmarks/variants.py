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


def llama(lib, width=168, heads=6, length=75):
    """A language model with an RMS norm, rotary positions and a gated MLP, all written out."""
    nn, F = lib.nn, lib.nn.functional
    half = width // heads // 2

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.gains = nn.ParameterList([nn.Parameter(lib.ones(width)) for _ in range(2)])
            self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
            self.gate, self.up, self.down = nn.Linear(width, 450), nn.Linear(width, 450), nn.Linear(450, width)
            angles = lib.arange(length)[:, None] * 10_000 ** (-lib.arange(half) / half)
            self.register_buffer("cos", angles.cos())
            self.register_buffer("sin", angles.sin())

        def normed(self, x, which):
            return x * lib.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gains[which]

        def turned(self, x):
            a, b = x.chunk(2, -1)
            return lib.cat([a * self.cos - b * self.sin, a * self.sin + b * self.cos], -1)

        def forward(self, x):
            h = self.normed(x, 0)
            q, k, v = (layer(h).unflatten(2, (heads, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
            mixed = F.scaled_dot_product_attention(self.turned(q), self.turned(k), v, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).flatten(2))
            h = self.normed(x, 1)
            return x + self.down(F.silu(self.gate(h)) * self.up(h))

    return nn.Sequential(nn.Embedding(65, width), Block(), Block(), Block(), nn.Linear(width, 65), nn.Flatten(0, 1))


def unet(lib):
    """Down and up again, with group norm, a transposed convolution and a skip connection."""
    nn = lib.nn

    def unit(inputs, outputs, stride=1):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.SiLU())

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last, self.head = unit(3, 20), unit(40, 20), nn.Linear(20, 10)
            self.deep = nn.Sequential(unit(20, 44, stride=2), unit(44, 44), nn.ConvTranspose2d(44, 20, 2, 2))

        def forward(self, x):
            x = self.first(x)
            return self.head(self.last(lib.cat([x, self.deep(x)], 1)).mean((2, 3)))

    return UNet()


def wavenet(lib, channels=52):
    """Gated, dilated convolutions along a signal."""
    nn = lib.nn

    class Gated(nn.Module):
        def __init__(self, dilation):
            super().__init__()
            self.conv = nn.Conv1d(channels, 2 * channels, 3, padding=dilation, dilation=dilation)
            self.mix = nn.Conv1d(channels, channels, 1)

        def forward(self, x):
            signal, gate = self.conv(x).chunk(2, 1)
            return x + self.mix(signal.tanh() * gate.sigmoid())

    blocks = [Gated(2**depth) for depth in range(5)]
    return nn.Sequential(nn.Conv1d(2, channels, 5), *blocks, nn.Flatten(), nn.Linear(channels * 201, 10))
