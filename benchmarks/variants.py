"""Models around the four workloads, which look for speed that holds only in the easy cases."""

from benchmarks.workloads import build


def unfused_cnn(nn):
    """`cnn` as most people write it, where no Sequential can fuse the norm, ReLU and pool."""
    F = nn.functional

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(1, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32)
            self.conv2, self.bn2 = nn.Conv2d(32, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64)
            self.fc1, self.fc2 = nn.Linear(3136, 128), nn.Linear(128, 10)

        def forward(self, x):
            x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 2)
            x = F.max_pool2d(F.relu(self.bn2(self.conv2(x))), 2)
            return self.fc2(F.relu(self.fc1(x.flatten(1))))

    return Net()


def cnn_with(make_norm):
    """`cnn` with `make_norm(nn, shape)` in place of each batch norm."""

    def make(nn):
        model = build(nn, "cnn")
        model[1], model[5] = make_norm(nn, (32, 28, 28)), make_norm(nn, (64, 14, 14))
        return model

    return make


def stack(width, size=3, stride=1, groups=1):
    """A stem, then three convolutions of one kind with biases and ReLUs, for 32x32 colour images."""

    def make(nn):
        layers = [nn.Conv2d(3, width, 3, padding=1), nn.ReLU()]
        for _ in range(3):
            layers += [nn.Conv2d(width, width, size, stride, size // 2, groups=groups), nn.ReLU()]
        return nn.Sequential(*layers, nn.AvgPool2d(32 // stride**3), nn.Flatten(), nn.Linear(width, 10))

    return make
