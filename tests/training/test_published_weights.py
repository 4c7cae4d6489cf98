"""Published weights give PyTorch's logits. Each test needs a `model.safetensors` from Hugging Face.

Set MINIDL_RESNET18 to a copy of that of timm/resnet18.a1_in1k, and MINIDL_GPT2 to that of distilbert/distilgpt2.
"""

import os
from collections import OrderedDict
from functools import partial
from itertools import product

import numpy as np
import pytest
from safetensors.numpy import load_file

import minidl

WEIGHTS, GPT2_WEIGHTS = os.environ.get("MINIDL_RESNET18"), os.environ.get("MINIDL_GPT2")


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
    ours, theirs = resnet18(minidl.nn), resnet18(torch.nn)
    ours.load_state_dict(minidl.load(WEIGHTS))
    theirs.load_state_dict({key: torch.tensor(array) for key, array in load_file(WEIGHTS).items()})
    pictures = minidl.data.load("sample").test.images[:4].repeat(3, 1).repeat(8, 2).repeat(8, 3)
    x = (pictures.astype(np.float32) / 255 - 0.45) / 0.225
    with minidl.no_grad(), torch.no_grad():
        difference = np.abs(ours(minidl.tensor(x)).numpy() - theirs(torch.tensor(x)).numpy()).max()
    print(f"the logits differ by {difference:.1e} at most")
    assert difference < 1e-3


GPT2_LAYERS = {
    "ln_1": "norm1.",
    "attn.c_attn": "self_attn.in_proj_",
    "attn.c_proj": "self_attn.out_proj.",
    "ln_2": "norm2.",
    "mlp.c_fc": "linear1.",
    "mlp.c_proj": "linear2.",
}


def distilgpt2_logits(library, tokens):
    nn, gelu = library.nn, partial(library.nn.functional.gelu, approximate="tanh")
    stored = {key.removeprefix("transformer."): library.tensor(each) for key, each in load_file(GPT2_WEIGHTS).items()}
    state = {f"norm.{kind}": stored[f"ln_f.{kind}"] for kind in ("weight", "bias")}
    for depth, (theirs, ours), kind in product(range(6), GPT2_LAYERS.items(), ("weight", "bias")):
        state[f"layers.{depth}.{ours}{kind}"] = stored[f"h.{depth}.{theirs}.{kind}"].t()  # stored as (in, out)
    block = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, gelu, batch_first=True, norm_first=True)
    blocks = nn.TransformerEncoder(block, 6, nn.LayerNorm(768), enable_nested_tensor=False).eval()
    blocks.load_state_dict(state)
    future = library.tensor(~np.tri(tokens.shape[1], dtype=bool))
    with library.no_grad():
        x = stored["wte.weight"][library.tensor(tokens)] + stored["wpe.weight"][: tokens.shape[1]]
        return (blocks(x, future) @ stored["wte.weight"].t()).numpy()


@pytest.mark.skipif(not GPT2_WEIGHTS, reason="MINIDL_GPT2 does not name the published weights")
def test_distilgpt2_gives_pytorchs_logits():
    tokens = np.random.default_rng(0).integers(50257, size=(2, 40))
    theirs = distilgpt2_logits(pytest.importorskip("torch"), tokens)
    difference = np.abs(distilgpt2_logits(minidl, tokens) - theirs).max()
    print(f"the logits differ by {difference:.1e} at most")
    assert difference < 1e-3
