"""Draws norm_axes.png. The shading is measured: it marks the inputs that one output has a gradient for."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import minidl
from minidl import nn

PANELS = {
    "batch, renorm, sync": "batch",
    "ghost (runs of 3)": "ghost:ghost_size=3",
    "activation": "activation",
    "switchable": "switchable",
    "layer, rms": "layer",
    "group, evonorm-s0 (2 groups)": "group:groups=2",
    "instance, frn": "instance",
    "lrn (size 5)": "lrn:size=5",
}
SIDE = 6
OUTPUT = (SIDE - 1, 0, SIDE - 1)  # the corner that faces the viewer


def inputs_behind_output(name: str) -> np.ndarray:
    x = minidl.randn(SIDE, SIDE, SIDE, dtype=minidl.float64, requires_grad=True)
    (gradient,) = minidl.autograd.grad(nn.make_norm(name, (SIDE, SIDE)).double()(x)[OUTPUT], x)
    return gradient.abs().numpy() > 1e-12


minidl.manual_seed(0)
figure, panels = plt.subplots(2, 4, figsize=(10, 5.4), subplot_kw={"projection": "3d", "proj_type": "ortho"})
for panel, (title, name) in zip(panels.flat, PANELS.items(), strict=True):
    colours = np.where(inputs_behind_output(name), "#5b9bd5", "#f2f2f2")
    colours[OUTPUT] = "#e8701a"
    panel.voxels(np.ones(colours.shape, bool), facecolors=colours, edgecolor="#777777", linewidth=0.4, shade=False)
    for label, place in {"N": (3, -1.2, -1), "C": (7.2, 3, -1), "H, W": (-0.8, -0.8, 3)}.items():
        panel.text(*place, label, ha="center", va="center")
    panel.view_init(elev=22, azim=-45)
    panel.set_box_aspect((1, 1, 1))
    panel.set_axis_off()
    panel.set_title(title, fontsize=11, y=0.96)
figure.subplots_adjust(0.03, 0.01, 0.99, 0.96, 0.05, 0.08)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=80)
