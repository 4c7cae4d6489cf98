"""Set MINIDL_RESNET18 to a copy of https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors."""

import os
from collections import OrderedDict

import numpy as np
import pytest

import minidl

WEIGHTS = os.environ.get("MINIDL_RESNET18")


def resnet18(nn):
    """With timm's names for the layers, from `torch.nn` or `minidl.nn`."""

    class Block(nn.Module):
        def __init__(self, channels_in, channels):
            super().__init__()
            stride = channels // channels_in
            self.conv1, self.bn1 = nn.Conv2d(channels_in, channels, 3, stride, 1, bias=False), nn.BatchNorm2d(channels)
            self.conv2, self.bn2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False), nn.BatchNorm2d(channels)
            shortcut = [nn.Conv2d(channels_in, channels, 1, stride, bias=False), nn.BatchNorm2d(channels)]
            self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

        def forward(self, x):
            return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()

    layers = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64))
    layers.update(relu=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1))
    for number, (channels_in, channels) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
        layers[f"layer{number}"] = nn.Sequential(Block(channels_in, channels), Block(channels, channels))
    layers.update(average=nn.AvgPool2d(7), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    return nn.Sequential(layers).eval()


@pytest.mark.skipif(not WEIGHTS, reason="MINIDL_RESNET18 does not name the published weights")
def test_timms_resnet18_gives_pytorchs_logits():
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    ours, theirs = resnet18(minidl.nn), resnet18(torch.nn)
    ours.load_state_dict(minidl.load(WEIGHTS))
    theirs.load_state_dict(load_file(WEIGHTS))
    pictures = minidl.data.load("sample").test.images[:4].repeat(3, 1).repeat(8, 2).repeat(8, 3)
    x = (pictures.astype(np.float32) / 255 - 0.45) / 0.225
    with minidl.no_grad(), torch.no_grad():
        difference = np.abs(ours(minidl.tensor(x)).numpy() - theirs(torch.tensor(x)).numpy()).max()
    print(f"the logits differ by {difference:.1e} at most")
    assert difference < 1e-3
