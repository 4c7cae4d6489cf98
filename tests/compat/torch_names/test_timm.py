"""timm's models and norms run on minidl, with the weights and the scores that they have in PyTorch."""

import importlib.util

import numpy as np
import pytest

import minidl
from minidl.training import build_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="needs timm")]


@pytest.mark.parametrize("name", ["resnet18", "test_vit", "test_convnext", "test_efficientnet_evos"])
def test_a_model_gives_pytorchs_scores_and_takes_another_norm(name, torchvision, tmp_path):
    import safetensors.torch
    import timm
    import torch

    theirs = timm.create_model(name).eval()
    safetensors.torch.save_file(theirs.state_dict(), path := tmp_path / "weights.safetensors")
    spec = f"timm:create_model:model_name={name},checkpoint_path={str(path)!r}"
    x = np.random.default_rng(0).normal(size=(2, 3, 160, 160)).astype(np.float32)
    with torch.no_grad(), minidl.no_grad():
        ours = build_model(spec, x.shape[1:], 1000).eval()
        np.testing.assert_allclose(ours(minidl.tensor(x)), theirs(torch.tensor(x)), rtol=1e-5, atol=1e-5)
        if "evos" not in name:
            swapped = build_model(spec, x.shape[1:], 1000, "timm.layers.grn:GlobalResponseNorm")
            assert swapped(minidl.tensor(x)).shape == (2, 1000)
