"""Train a small CNN with a loop of your own.

python examples/mnist.py                              # the bundled Fashion-MNIST sample
python examples/mnist.py --data mnist --epochs 1      # or the path of your copy
"""

import argparse

import minidl
from minidl import nn, optim
from minidl.data import DataLoader, TensorDataset
from minidl.layers import functional as F

parser = argparse.ArgumentParser(description="Train a small CNN on grey images of 28x28.")
parser.add_argument("--data", default="sample")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
minidl.manual_seed(0)


def batches(split, shuffle):
    images = minidl.tensor(split.images, device=args.device).float() / 127.5 - 1
    return DataLoader(TensorDataset(images, minidl.tensor(split.labels, device=args.device)), 128, shuffle=shuffle)


def block(channels_in, channels_out):
    conv = nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels_out), nn.ReLU(), nn.MaxPool2d(2))


data = minidl.data.load(args.data)
train, test = batches(data.train, shuffle=True), batches(data.test, shuffle=False)
head = nn.Sequential(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, len(data.classes)))
model = nn.Sequential(block(1, 32), block(32, 64), head).to(args.device)
optimizer = optim.Adam(model.parameters())
schedule = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=args.epochs * len(train))

for epoch in range(1, args.epochs + 1):
    model.train()
    for images, labels in train:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        schedule.step()

    model.eval()
    with minidl.no_grad():
        correct = sum((model(images).argmax(1) == labels).sum().item() for images, labels in test)
    print(f"epoch {epoch}: last loss {loss.item():.3f}, test accuracy {correct / len(data.test):.2%}")
