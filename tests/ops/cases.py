"""Every op as an expression that minidl and PyTorch can both evaluate, with the shapes of its inputs a, b and c.

`T` is the library, and `const` makes a tensor on the inputs' device. Lengths differ, so a swapped axis cannot pass.
"""

import math

import numpy as np

import minidl

V, M, CUBE, IMAGE = (5,), (3, 4), (2, 3, 4), (2, 2, 4, 5)

ELEMENTWISE = {
    "a + b": [(3, 1), (2, 1, 4)],
    "T.add(a, b, alpha=0.5)": [M, ()],
    "a - b": [(4,), M],
    "T.sub(a, b, alpha=3)": [M, (3, 1)],
    "2 - a, 2 + a, 2 * a, 2 / a, 2 ** a, -a, +a": [V],
    "a * b": [(3, 1), (2, 1, 4)],
    "a * a * a": [()],
    "a / b.exp()": [M, (4,)],
    "a ** 3, a ** 2, a ** 0, a.exp() ** -0.5": [V],
    "a.exp() ** b": [M, (4,)],
    "a % 0.7, a % b.exp()": [V, V],
    "a.div(0.3, rounding_mode='trunc') * a, T.div(a, 0.3, rounding_mode='floor') * a, a.round(decimals=1) * a": [V],
    "const([7, -7, 6, -6, 0]).div(const([[2], [-2]]), rounding_mode='trunc'), (99 * a).round(decimals=-1) * a": [V],
    "a.detach() // 0.3, const([7, -7]) // 2, const([7, -7]) % 3": [V],
    "a.exp(), a.expm1(), a.sin(), a.cos(), a.tanh(), a.sigmoid(), a.erf(), a.square()": [V],
    "a.atan(), a.sinh(), a.cosh(), a.asinh(), F.selu(a), F.softsign(a)": [V],
    "(x := a.exp()).log(), x.log1p(), x.log2(), x.log10(), x.sqrt(), x.rsqrt(), x.reciprocal()": [V],
    "a.abs(), a.relu(), a.sign() * a, a.floor() * a, a.ceil() * a, a.round() * a": [V],
    "a.clamp(-0.5, 0.5), a.clamp(min=0), a.clamp_min(0.1), a.clamp_max(0.1), T.clip(a, max=0.2)": [M],
    "(0.9 * a.tanh()).erfinv(), F.celu(a, 0.7), F.hardswish(3 * a)": [M],
    "(a + const([0, math.nan, math.inf, -math.inf, 0])).nan_to_num(2, 3, -4)": [V],
    "a.clamp(min=b)": [M, (4,)],
    "T.maximum(a, b), T.minimum(a, b), T.max(a, b), T.min(a, b)": [M, (4,)],
    "T.where(a > 0, a, b), T.where(a > 0, 2.0, b), a.where(b > 0, b)": [M, (4,)],
    "a.masked_fill(b > 0, -3.0)": [M, (4,)],
    "a.lerp(b, 0.3), T.lerp(a, b, c), a.addcmul(b, c, value=2), a.addcdiv(b, c.exp(), value=-1)": [V, V, V],
    "a == b, a != b, a < b, a <= b, a > 0, a >= 0, (a > 0) & (b > 0), (a > 0) | (b > 0), ~(a > 0)": [M, (4,)],
    "(a > 0) ^ (a > 1), a.log().isnan(), (a / 0).isinf(), a.log().isfinite(), a.isclose(a + 1e-6)": [M],
}

REDUCTIONS = {
    "a.sum(), a.sum(1), a.sum((0, -1), keepdim=True), a.sum(axis=2, keepdims=True)": [CUBE],
    "a.mean(), a.mean(-1), a.mean([0, 2], True), T.mean(input=a, dim=0)": [CUBE],
    "a.sum(), a.mean(), a.max(), a.sum(0), a.softmax(0), a.flatten(), a.cumsum(0), a.norm()": [()],
    "a.argsort(), a.argsort(descending=True), *a.sort(), *a.topk(1), *a.median(0), *a.max(0), a.argmin(0)": [()],
    "a.sum(0), a.sum(1), a.exp(), a.T @ a, a.softmax(1), a.softmax(0), a.view(3, 0)": [(0, 3)],
    "a.var(), a.var(1, unbiased=False), a.var(0, correction=2), a.std(), a.std(False), a.std(1, keepdim=True)": [M],
    "*T.var_mean(a, 1, unbiased=False, keepdim=True), *T.std_mean(a)": [M],
    "a.norm(), a.norm(1), a.norm(3, dim=1), a.norm(dim=0, keepdim=True), a.norm(math.inf)": [M],
    "a.max(), a.min(), a.amax((0, 2)), a.amin(1, keepdim=True)": [CUBE],
    "*a.max(1), *a.min(0, keepdim=True), a.argmax(), a.argmin(1)": [M],
    "*a.sort(), *a.sort(0, descending=True), a.argsort(1), *a.topk(2), *a.topk(1, 0, largest=False)": [M],
    "a.median(), *a.median(1), *a.median(0, keepdim=True)": [M],
    "a.softmax(1), a.log_softmax(0), a.logsumexp(1), a.logsumexp((0, 1), keepdim=True)": [M],
    "a.masked_fill(const([True, False, False, True]), -math.inf).softmax(1)": [M],
    "a.cumsum(1), a.cumprod(1), a.cumsum(0), (a > 0).cumsum(1)": [(2, 5)],
    "a.prod(), a.prod(1), a.prod(0, keepdim=True)": [(2, 3)],
    "(a > 0).any(), (a > 0).all(1), (a > 0).sum(0), (a > 0).nonzero()": [M],
    "T.logical_and(a, a > 0), (a > 1).logical_or(a < 0), a.relu().logical_not(), (a > 0).sum(dtype=a.dtype)": [M],
    "a.norm(0.5), a.norm(-1, 1), a.norm(-math.inf), a.relu().norm(0.5, 0), a.relu().norm(-2, 0), a.relu().norm(0)": [M],
    "(a > 0).cumsum(0, dtype=a.dtype), (a > 0).prod(0, dtype=a.dtype), (a > 0).softmax(1, a.dtype), a[0, 0].prod(0)": [
        M
    ],
    "a.sum_to_size(3, 1)": [CUBE],
}

SHAPES = {
    "a.view(4, -1), a.reshape((6, 4)), a.flatten(1), a.unflatten(2, (2, 2)), a.view_as(a.flatten())": [CUBE],
    "a.permute(2, 0, 1), a.transpose(0, -1).reshape(-1), a.mT.contiguous().view(-1), a.clone()": [CUBE],
    "a.T, a.t(), a.flip(0), a.flip([0, 1]), a.roll(1), a.roll((1, -1), (0, 1))": [M],
    "a.squeeze(), a.squeeze(0), a.unsqueeze(-1), a.expand(2, 4, -1, 2), a.expand_as(a)": [(1, 3, 1)],
    "a.movedim(0, -1), T.movedim(a, (2, 0), (0, 1)), a.diagonal(), a.diagonal(-1, 2, 1), a.diag_embed(1, 0, 2)": [CUBE],
    "*T.meshgrid(a, b, indexing='ij'), *T.meshgrid([a, b, a], indexing='xy')": [(2,), (3,)],
    "*const([[3, 1], [1, 3]]).unique(return_inverse=True, return_counts=True), const([[3, 1, 3]]).unique(dim=1)": [V],
    "a.addmm(b, c, beta=2, alpha=3), T.baddbmm(a, b[None], c[None], beta=0)": [(4,), (3, 2), (2, 4)],
    "a.matrix_power(0), a.matrix_power(3), T.linalg.matrix_power(a, 6), (a @ a.mT + 1).matrix_power(-1)": [(2, 2, 2)],
    "a.repeat(2, 1, 2), a.repeat_interleave(2, 1), a.repeat_interleave(2)": [(2, 3)],
    "*a.split(3, 1), *a.split([1, 2]), *a.chunk(2), *a.unbind(1), a.narrow(1, -3, 2)": [M],
    "T.cat([a, b, a], 1), T.stack([a, a * a], -1)": [M, (3, 2)],
    "a.tril(), a.tril(-1), a.triu(1), a.diag(), a[0].diag(), a.trace()": [M],
    "a.diag(1), a.diag(-2), a[0].diag(-1), a[0].diag(2), T.einsum('ii', a[:, 1:]), T.einsum('ii->i', a[:, :3])": [M],
    "a.repeat_interleave(const([2, 0, 1]), 0), a.index_add(0, const([1, 1]), a[:2] ** 2, alpha=-2)": [M],
    "a[1], a[-1, 2], a[:, 1:3], a[..., ::2], a[None, :, None, 0], a[1, 2, 3]": [CUBE],
    "a[[2, 0, 2, -1]], a[range(3), const([1, 1, 0])], a[np.array([[0, 1], [1, 1]])], a[const(1)]": [M],
    "a[0, :, [1, 1]], a[[0, 1], :, [3, 2]], a[:, [[0], [2]], [1, 3]], a[..., [0]]": [CUBE],
    "a[a > 0], a[:, a[0] > 0], a[a[:, 0] > 9], a[const(1) : const(3)]": [M],
    "a.gather(1, const([[0, 0], [3, 1]])), a.index_select(1, const([3, 3, 0]))": [M],
    "a.scatter(1, const([[0, 2, 1], [3, 1, 0]]), b), a.scatter(0, const([[2, 1]]), 5.0)": [M, (2, 3)],
    "a.scatter_add(1, const([[0, 0], [3, 1]]), b[:, :2]), a.index_add(0, const([1, 1]), b)": [M, (2, 4)],
}

PRODUCTS = {
    "a @ b, a.mm(b)": [(2, 3), M],
    "a @ b": [(2, 1, 2, 3), (3, 3, 2)],
    "a @ b, c @ a, b @ b, b.dot(b), T.outer(b, c)": [CUBE, (4,), (3,)],
    "a @ b, a.bmm(a.mT)": [CUBE, (4, 2)],
    "T.einsum('bij,kj->kbi', a, b), T.einsum('bij,bij,kj->b', a, a, b), T.einsum('ij->j', b)": [CUBE, (2, 4)],
    "F.linear(a, b, c), F.linear(a[0, 0], b)": [CUBE, (2, 4), (2,)],
    "F.conv2d(a, b, c, padding=1)": [(2, 2, 3, 4), (3, 2, 2, 3), (3,)],
    "F.conv2d(a, b, stride=2)": [(1, 1, 5, 6), (2, 1, 2, 3)],
    "F.conv2d(a, b, stride=(1, 2), padding=(2, 0), dilation=(2, 1), groups=2)": [(1, 4, 3, 4), (2, 2, 2, 2)],
    "F.conv2d(a, b, padding='same'), F.conv2d(a, b, padding='valid')": [(2, 3, 4), (1, 2, 2, 3)],
    "F.conv_transpose2d(a, b, c, 2, 1, (1, 0))": [(2, 2, 2, 3), (2, 3, 3, 2), (3,)],
    "F.conv_transpose2d(a, b, output_padding=(1, 2), dilation=3)": [(1, 2, 3), (1, 1, 2, 2)],
    "F.conv_transpose2d(a, b, groups=2, dilation=2)": [(4, 2, 3), (4, 1, 2, 2)],
}

FUNCTIONAL = {
    "F.relu(a), F.leaky_relu(a, 0.2), F.elu(a, 0.7), F.relu6(5 * a), F.hardtanh(a)": [M],
    "F.gelu(a), F.gelu(a, approximate='tanh'), F.silu(a), F.mish(a), F.logsigmoid(a)": [V],
    "F.softplus(a), F.softplus(a, 2, 1), F.tanh(a), F.sigmoid(a), F.elu(a + 1000), F.softplus(a - 1000)": [V],
    "F.prelu(a, b), F.prelu(a, c)": [(2, 3, 2), (3,), (1,)],
    "F.max_pool2d(a, 2), F.max_pool2d(a, 3, 2, 1), F.max_pool2d(a[0], (2, 1), 1, dilation=2)": [IMAGE],
    "F.avg_pool2d(a, 2), F.avg_pool2d(a, 3, 2, 1), F.avg_pool2d(a, 3, 2, 1, count_include_pad=False)": [(1, 2, 4, 5)],
    "F.adaptive_avg_pool2d(a, 1), F.adaptive_avg_pool2d(a, (3, 2)), F.adaptive_avg_pool2d(a, (None, 7))": [(1, 4, 5)],
    "F.max_pool2d(a, 2, ceil_mode=True), *F.max_pool2d(a, 3, 2, 1, 1, True, True)": [(2, 4, 5)],
    "*F.adaptive_max_pool2d(a, 3, return_indices=True)": [(1, 4, 5)],
    "*[F.avg_pool2d(a, 3, 2, 1, True, *more) for more in ([True], [False], [True, 2])]": [(1, 1, 4, 5)],
    "F.adaptive_max_pool2d(a, 1), F.adaptive_max_pool2d(a, (3, 2))": [(1, 2, 4, 5)],
    "F.pad(a, (1, 2)), F.pad(a, (-1, 1, 2, -2), value=3.0), F.pad(a, (0, 0))": [M],
    "F.pad(a, (2, 1, 1, 0), 'reflect'), F.pad(a, (2, -1), 'replicate'), F.pad(a, (1, 2), 'circular')": [(1, 3, 4)],
    "F.pad(a, (-1, 2), 'circular'), F.pad(a, (2, -1), 'circular'), F.pad(a, (-2, 3), 'reflect')": [(1, 3, 4)],
    "F.interpolate(a, scale_factor=2), F.interpolate(a, (2, 7)), F.interpolate(a, scale_factor=1.7)": [(1, 1, 3, 4)],
    "F.interpolate(a, (5, 3), mode='bilinear'), F.interpolate(a, 5, None, 'bilinear', True)": [(1, 1, 3, 4)],
    "F.interpolate(a, scale_factor=1.7, mode='bilinear'), F.interpolate(a[0], 1, None, 'linear', True)": [(1, 1, 3, 4)],
    "F.interpolate(a, scale_factor=(1.1, 2.2)), F.interpolate(a, scale_factor=1.1, mode='bilinear')": [(1, 1, 3, 4)],
    "F.interpolate(a, 7, mode='nearest-exact')": [(1, 1, 4)],
    "F.embedding(const([[2, 0], [2, 1]]), a), F.one_hot(const([2, 0]), 4), F.one_hot(const([[1], [2]]))": [M],
    "F.normalize(a), F.normalize(a, 1, 0), F.cosine_similarity(a, b), F.cosine_similarity(a, b, 0)": [M, (1, 4)],
    "F.dropout(a, 0.0), F.dropout(a, 1.0), F.dropout(a, training=False)": [V],
    "F.batch_norm(a, None, None, b, c, training=True)": [(3, 2, 2), (2,), (2,)],
    "F.layer_norm(a, (4,), b, c), F.group_norm(a, 2, b, c)": [M, (4,), (4,)],
}

LOSSES = {
    "F.cross_entropy(a, const([3, 0, 3])), F.cross_entropy(a[0], const(2))": [M],
    "F.cross_entropy(a, const([3, 1, 0]), const([1.0, 2, 3, 4]), ignore_index=1, label_smoothing=0.2)": [M],
    "F.cross_entropy(a, const([[0, 2], [-100, 1]]), reduction='none')": [(2, 3, 2)],
    "F.cross_entropy(a, b.softmax(1), const([1.0, 2, 3, 4]), label_smoothing=0.1)": [M, M],
    "F.nll_loss(a, const([3, 0, 1]), const([1.0, 2, 3, 4])), F.nll_loss(a, const([0, 0, 1]), reduction='sum')": [M],
    "F.nll_loss(a[0], const(2)), F.mse_loss(a, a * a, size_average=False), T.nn.L1Loss(reduce=False)(a, -a)": [M],
    "F.mse_loss(a, b), F.l1_loss(a, b, reduction='sum'), F.smooth_l1_loss(a, b, reduction='none', beta=0.9)": [V, V],
    "F.binary_cross_entropy_with_logits(a, b.sigmoid()), F.binary_cross_entropy(a.sigmoid(), b.sigmoid())": [V, V],
    "F.binary_cross_entropy_with_logits(a, b.sigmoid(), const([[1.0], [2]]), pos_weight=const([3.0, 4]))": [(2, 2)] * 2,
    "F.kl_div(a, b.softmax(1), reduction='batchmean'), F.kl_div(a, b, reduction='sum', log_target=True)": [M, M],
    "F.kl_div(a, const([0.0, 1, 0, 0.5, 0.5]), reduction='none')": [V],
}

IN_PLACE = {
    "(a + 1).add_(b).sub_(b, alpha=2).mul_(2).neg_().abs_().add(1).sqrt_()": [M, (4,)],
    "(a + 0).mul_(b), (a + 0).div_(b.exp()), (a + 0).pow_(2), (a + 0).exp_(), (a + 0).tanh_()": [V, V],
    "(a + 0).lerp_(b, 0.2), (a + 0).addcmul_(b, b), (a + 0).clamp_(0), (a + 0).masked_fill_(b > 0, 1)": [V, V],
    "F.relu(a + 0, True), F.leaky_relu(a + 0, 0.1, True), F.elu(a + 0, 1, True), F.silu(a + 0, True)": [V],
    "(a + 0).copy_(b) * a, (a + 0).zero_() + a, (a + 0).fill_(2) * a": [M, (4,)],
    "(x := a + 0)[1].add_(b), x[:, 1:3].mul_(3), x.T[0, 2].copy_(b[0]), x": [M, (4,)],
    "(x := T.zeros_like(a)).expand(2, 3, 4), x.view(-1)[2:6].add_(b), x[0].add_(x[1]), x": [M, (4,)],
}

SPD = "(s := a @ a.mT + const(np.eye(3)))"
LINEAR_ALGEBRA = {  # The signs of eigenvectors and singular vectors are arbitrary, so the cases square them.
    "T.einsum('...ij,...jk->...ik', a, b), T.einsum('...ij,...jk', a, b), T.einsum('i...->...', a)": [
        (2, 1, 3, 4),
        (5, 4, 2),
    ],
    "T.linalg.inv(a), T.linalg.solve(a, b), T.linalg.solve(a, c), T.linalg.solve(a, c[0]), T.linalg.solve(a[0], b)": [
        (2, 3, 3),
        (2, 3, 4),
        (2, 3),
    ],
    f"T.linalg.cholesky({SPD}), T.linalg.cholesky(s, upper=True)": [CUBE],
    "(e := T.linalg.eigh(a + a.mT)).eigenvalues, e.eigenvectors ** 2, T.linalg.eigvalsh(a + a.mT, 'U')": [(2, 3, 3)],
    "(d := T.linalg.svd(a, full_matrices=False)).S, d.U ** 2, d.Vh ** 2, d.U @ d.Vh": [CUBE],
    "(d := T.linalg.svd(a)).S, d.U[:, :3] ** 2, d.Vh ** 2, T.linalg.svdvals(b), T.linalg.svd(b).U ** 2": [
        (4, 3),
        (2, 2),
    ],
    "*[T.linalg.vector_norm(a, p, (0, 2), True) for p in (2, 1, 3, -1, math.inf, -math.inf)]": [CUBE],
    "*[T.linalg.matrix_norm(a, p) for p in ('fro', 'nuc', 1, -1, 2, -2, math.inf, -math.inf)]": [CUBE],
    "T.linalg.norm(a), T.linalg.norm(a[0], 2), T.linalg.norm(a, 1, (2, 0), True), T.linalg.norm(a, 3, dim=1)": [CUBE],
}
QKV = [(2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 2)]
SEQUENCES = {
    "F.conv1d(a, b, c, stride=2, padding=1), F.conv1d(a[0], b, padding='same', dilation=2)": [
        (2, 2, 7),
        (3, 2, 3),
        (3,),
    ],
    "F.scaled_dot_product_attention(a, b, c), F.scaled_dot_product_attention(a, b, c, is_causal=True, scale=0.3)": QKV,
    "F.scaled_dot_product_attention(a, b, c, const([[1, 0, 1, 1, 0], [0] * 5, [0, 0, 0, 0, 1]]).bool())": QKV,
    "F.scaled_dot_product_attention(a, b, c, b[:1, :, None, :, 0] + const([[0.0], [-math.inf], [1.0]]))": QKV,
    "F.scaled_dot_product_attention(T.cat([a, -a], 1), b, c, enable_gqa=True)": QKV,
}

CASES = [
    (expression, shapes)
    for table in (ELEMENTWISE, REDUCTIONS, SHAPES, PRODUCTS, FUNCTIONAL, LOSSES, IN_PLACE, LINEAR_ALGEBRA, SEQUENCES)
    for expression, shapes in table.items()
]


def make_inputs(shapes, library=minidl, dtype="float64", device="cpu"):
    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.normal(size=shape), dtype) for shape in shapes]
    return [library.tensor(array, device=device, requires_grad=True) for array in arrays]


def evaluate(expression, inputs, library=minidl):
    """The expression's values, as a tuple."""

    def const(values):
        tensor = library.tensor(values, device=inputs[0].device)
        return tensor.to(inputs[0].dtype) if tensor.is_floating_point() else tensor

    names = {"T": library, "F": library.nn.functional, "const": const, "math": math, "np": np}
    return eval(f"({expression},)", names | dict(zip("abc", inputs, strict=False)))


def with_derivatives(outputs, inputs, library=minidl):
    """The outputs, then the first and second derivatives of a fixed random mix of them, all as NumPy arrays."""
    rng, found = np.random.default_rng(1), list(outputs)
    for _ in range(2):
        terms = [(y, rng.normal(size=tuple(y.shape))) for y in outputs]
        terms = [(y * library.tensor(mix).to(y)).sum() for y, mix in terms if y.requires_grad]
        slopes = (
            library.autograd.grad(terms, inputs, create_graph=True, allow_unused=True)
            if terms
            else [None] * len(inputs)
        )
        outputs = [library.zeros_like(x) if slope is None else slope for x, slope in zip(inputs, slopes, strict=True)]
        found += outputs
    return [y.detach().cpu().numpy().copy() for y in found]


def assert_same(ours, theirs, tolerance):
    """Two lists of arrays agree in dtype, shape and value."""
    for i, (got, want) in enumerate(zip(ours, theirs, strict=True)):
        scale = np.abs(want[np.isfinite(want)], dtype=float).max(initial=1)
        np.testing.assert_allclose(got, want, tolerance, tolerance * scale, err_msg=f"result {i}", strict=True)
