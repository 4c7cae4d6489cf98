"""dlib's per-pixel losses. Each divides by the number of all pixels, the ignored ones included."""

from minidl.compat.dlib.arithmetic import check_shape
from minidl.layers import functional as F
from minidl.tensor import Tensor

_LABEL_TO_IGNORE = 65535
_NO_LABEL = -(2**31)


def loss_binary_log_per_pixel(x: Tensor, labels: Tensor) -> Tensor:
    """mean(|l| * log(1 + exp(-sign(l) * x))) for x (N, 1, H, W) and real labels l (N, H, W). Label 0 is ignored."""
    check_shape("x", x, (len(labels), 1, *labels.shape[1:]))
    labels = labels.to(x.dtype)
    losses = F.binary_cross_entropy_with_logits(x.squeeze(1), (labels > 0).to(x.dtype), reduction="none")
    return (losses * labels.abs()).mean()


def loss_multiclass_log_per_pixel(x: Tensor, labels: Tensor) -> Tensor:
    """mean(-log softmax(x)[label]) for x (N, C, H, W) and integer labels (N, H, W). Label 65535 counts as 0 loss."""
    return F.cross_entropy(x, labels, ignore_index=_LABEL_TO_IGNORE, reduction="none").mean()


def loss_multiclass_log_per_pixel_weighted(x: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """mean(-weight * log softmax(x)[label]), with one weight a pixel. A label that is no class needs weight 0."""
    check_shape("weights", weights, labels.shape)
    labels = labels if labels.is_floating_point() else labels.long()  # the loss refuses floats
    excused = (weights == 0) & ((labels < 0) | (labels >= x.size(1)))
    losses = F.cross_entropy(x, labels.masked_fill(excused, _NO_LABEL), ignore_index=_NO_LABEL, reduction="none")
    return (losses * weights).mean()


def loss_mean_squared_per_channel_and_pixel(x: Tensor, target: Tensor) -> Tensor:
    """mean((x - target)^2). The gradient is the true one, which is twice dlib's."""
    return F.mse_loss(x, target)
