"""A batch of images as one picture."""

import os
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from minidl.ops.shapes import stack
from minidl.tensor import Tensor
from minidl.vision.transforms.functional import to_pil_image

__all__ = ["make_grid", "save_image"]


def make_grid(
    tensor: Tensor | Sequence[Tensor],
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0.0,
) -> Tensor:
    """Images (N, C, H, W) side by side in rows of `nrow`, as one image (C, H', W'). Grey becomes three channels.

    `normalize` maps `value_range` to 0..1. By default that is the range of all images, or with `scale_each` of each.
    """
    batch = tensor if isinstance(tensor, Tensor) else stack(tensor)
    if not 2 <= batch.ndim <= 4 or not batch.numel() or nrow < 1 or padding < 0:
        raise ValueError(
            f"make_grid needs images (N, C, H, W), nrow >= 1 and padding >= 0, got {batch.shape}, {nrow} and {padding}."
        )
    images = np.array(batch.detach().cpu().numpy(), ndmin=4)
    images = images.repeat(3, axis=1) if images.shape[1] == 1 else images
    if normalize:
        axes = (1, 2, 3) if scale_each else None
        images = images.astype(np.promote_types(images.dtype, np.float32))
        low, high = value_range or (images.min(axes, keepdims=True), images.max(axes, keepdims=True))
        images = ((images.clip(low, high) - low) / np.maximum(high - low, 1e-5)).astype(images.dtype)
    N, C, H, W = images.shape
    if N == 1:
        return Tensor(images[0]).to(batch.device)
    columns = min(nrow, N)
    grid = np.full(
        (C, -(-N // columns) * (H + padding) + padding, columns * (W + padding) + padding), pad_value, images.dtype
    )
    for index, image in enumerate(images):
        top, left = padding + index // columns * (H + padding), padding + index % columns * (W + padding)
        grid[:, top : top + H, left : left + W] = image
    return Tensor(grid).to(batch.device)


def save_image(
    tensor: Tensor | Sequence[Tensor], fp: str | os.PathLike[str] | BinaryIO, format: str | None = None, **kwargs: Any
) -> None:
    """Write `make_grid(tensor, **kwargs)` as an image file, in which 0 is black and 1 is white."""
    pixels = (make_grid(tensor, **kwargs).float() * 255 + 0.5).clamp(0, 255).to(np.uint8)
    to_pil_image(pixels).save(fp, format)
