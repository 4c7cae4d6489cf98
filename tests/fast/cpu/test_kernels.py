"""Each fast CPU kernel against the reference in float64, on generated shapes and memory layouts."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import minidl
from minidl.backend import seam
from minidl.layers import functional as F
from minidl.ops.normalization import apply_statistics, normalize_over

pytestmark = pytest.mark.skipif(bool(seam.why_not_fast("cpu")), reason=str(seam.why_not_fast("cpu")))

generated = settings(max_examples=60, derandomize=True, deadline=None, database=None)
channel_counts = st.sampled_from([1, 3, 6, 10, 16, 24, 33, 64, 70])
batch_sizes = st.sampled_from([1, 2, 5, 16])
layouts = st.sampled_from(["row-major", "channels-last", "strided", "reversed"])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.fixture(autouse=True, scope="module")
def three_threads():
    """An odd count, so that jobs are cut unevenly on any machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("minidl.backend.threads._chosen", 3)
        patch.setattr("minidl.fast.cpu.team._WORK_FOR_A_THREAD", 100)
        patch.setattr("minidl.fast.cpu.single._WORTH_A_CALL", 1)
        patch.setattr("minidl.fast.cpu.products._TINY", 0)
        patch.setattr(seam, "LARGE", 1)
        yield


def laid_out(values, layout):
    if layout == "channels-last" and values.ndim > 2:
        return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1)
    if layout == "strided" and values.ndim:
        return np.repeat(values, 2, axis=-1)[..., ::2]
    return np.flip(np.flip(values).copy()) if layout == "reversed" and values.ndim else values


def results(function, arrays, layout):
    """The outputs, and the gradient of every input."""
    inputs = [minidl.Tensor(laid_out(array, layout), requires_grad=True) for array in arrays]
    outputs = function(*inputs)
    y, *others = outputs if isinstance(outputs, tuple) else [outputs]
    dy = np.random.default_rng(1).normal(size=y.shape).astype(np.float32).astype(y.dtype)
    y.backward(minidl.Tensor(laid_out(dy, layout)))
    return [x.detach().numpy() for x in [y, *others, *(x.grad for x in inputs)]]


def check(kernels, function, arrays, layout="row-major", tolerance=2e-5):
    arrays = [np.random.default_rng(i).normal(size=x) if isinstance(x, tuple) else x for i, x in enumerate(arrays)]
    arrays, used, find = [np.asarray(x, np.float32) for x in arrays], set(), seam.find

    def spy(name, *arguments):
        kernel = find(name, *arguments)
        used.add(kernel and name)
        return kernel

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(seam, "find", spy)
        fast = results(function, arrays, layout)
    assert set(kernels.split()) <= used
    with seam.reference_kernels():
        exact = results(function, [x.astype(np.float64) for x in arrays], "row-major")
    for got, want in zip(fast, exact, strict=True):
        assert got.dtype == np.float32
        np.testing.assert_allclose(
            got, want, rtol=0, atol=tolerance * max(1, np.abs(want[np.isfinite(want)]).max(initial=0))
        )


CONVOLUTION = "conv2d conv2d_input_gradient conv2d_weight_gradient"


@settings(generated, max_examples=150)
@given(
    batch_sizes,
    channel_counts,
    channel_counts,
    pairs(1, 12),
    pairs(1, 5),
    pairs(1, 3),
    pairs(0, 3),
    pairs(1, 3),
    st.integers(1, 3),
    layouts,
)
def test_convolution(n, c, k, size, kernel, stride, padding, dilation, groups, layout):
    assume(all(size[i] + 2 * padding[i] > dilation[i] * (kernel[i] - 1) for i in (0, 1)))
    shapes = [(n, c * groups, *size), (k * groups, c, *kernel)]
    check(CONVOLUTION, lambda x, w: F.conv2d(x, w, None, stride, padding, dilation, groups), shapes, layout)


@generated
@given(batch_sizes, channel_counts, pairs(5, 12), st.sampled_from([3, 5]), pairs(1, 2), pairs(0, 2), layouts)
def test_depthwise_convolution(n, c, size, kernel, stride, padding, layout):
    shapes = [(n, c, *size), (c, 1, kernel, kernel)]
    check(CONVOLUTION, lambda x, w: F.conv2d(x, w, None, stride, padding, groups=c), shapes, layout)


@generated
@given(st.sampled_from([8, 10, 16, 24, 70]), st.sampled_from([8, 17, 32, 64]), pairs(5, 19), pairs(0, 3), layouts)
def test_winograd_convolution(c, k, size, padding, layout):
    check(CONVOLUTION, lambda x, w: F.conv2d(x, w, padding=padding), [(33, c, *size), (k, c, 3, 3)], layout)


@pytest.mark.parametrize("x_shape", [(1, 8, 90, 130), (40, 270, 4, 4)], ids=["many chunks", "many channels"])
def test_winograd_beyond_one_block(x_shape):
    check(CONVOLUTION, lambda x, w: F.conv2d(x, w, padding=1), [x_shape, (20, x_shape[1], 3, 3)])


def test_winograd_can_be_switched_off(monkeypatch):
    """Small whole numbers convolve exactly by the direct method, but not by Winograd's."""
    rng = np.random.default_rng(0)
    x, w = (minidl.tensor(rng.integers(-9, 9, shape)).float() for shape in [(8, 16, 8, 8), (16, 16, 3, 3)])
    exact = F.conv2d(x.double(), w.double()).numpy()
    assert (F.conv2d(x, w).numpy() != exact).any()
    monkeypatch.setenv("MINIDL_WINOGRAD", "0")
    assert (F.conv2d(x, w[1:]).numpy() == exact[:, 1:]).all()  # a shape that has been planned keeps its method


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e4, 1e6, -1e9])
@pytest.mark.parametrize("place", [(7, 6), (0, 0), (3, 4)])
def test_winograd_keeps_an_outlier_to_its_own_windows(outlier, place):
    rng = np.random.default_rng(0)
    x, dy = rng.normal(size=(2, 8, 16, 16, 16)).astype(np.float32)
    w = rng.normal(size=(16, 16, 3, 3)).astype(np.float32) / 12
    x[(2, 11, *place)] = outlier
    dy[2] = 0  # as if that sample were masked

    def outcome(dtype):
        y = F.conv2d(minidl.tensor(x, dtype), weight := minidl.tensor(w, dtype, requires_grad=True), padding=1)
        y.backward(minidl.tensor(dy, dtype))
        return y.detach().numpy(), weight.grad.numpy() / 40

    for got, want in zip(outcome(minidl.float32), outcome(minidl.float64), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3)


@generated
@given(*[st.sampled_from([1, 5, 17, 64, 130, 400, 1100])] * 3, st.booleans(), st.booleans(), layouts)
def test_matmul(m, k, n, turn_a, turn_b, layout):
    assume(m * k * n < 2**26)
    shapes = [(k, m) if turn_a else (m, k), (n, k) if turn_b else (k, n)]
    check("matmul", lambda a, b: (a.T if turn_a else a) @ (b.T if turn_b else b), shapes, layout)


@generated
@given(batch_sizes, channel_counts, channel_counts, st.booleans(), layouts)
def test_linear(n, c, k, bias, layout):
    check("linear", F.linear, [(n, c), (k, c), (k,)][: 2 + bias], layout)


@generated
@given(batch_sizes, channel_counts, pairs(4, 11), pairs(1, 4), pairs(1, 5), pairs(0, 2), st.integers(0, 2), layouts)
def test_pooling(n, c, size, kernel, stride, padding, kind, layout):
    assume(padding[0] < kernel[0] and padding[1] < kernel[1])
    x = np.random.default_rng(0).integers(-3, 3, (n, c, *size))  # many ties
    if kind == 2:
        check("max_pool", lambda x: F.max_pool2d(x, kernel, stride, padding), [x], layout)
    else:
        check("avg_pool", lambda x: F.avg_pool2d(x, kernel, stride, padding, count_include_pad=kind), [x], layout)


def test_nan_wins_a_max_pool_and_passes_a_relu():
    x = np.random.default_rng(0).normal(size=(4, 16, 32, 32))
    x[1, 2, 5, 4] = x[3, 0, 0, 0] = np.nan
    check("max_pool relu", lambda x: F.max_pool2d(x.relu(), 2), [x])


@generated
@given(
    st.sampled_from(["batch", "instance", "layer", "group"]),
    batch_sizes,
    channel_counts,
    pairs(2, 8),
    st.integers(0, 2),
    *[st.booleans()] * 2,
    layouts,
)
def test_normalize(kind, n, c, size, parameters, center, unbiased, layout):
    x_shape, axes, affine_shape = {
        "batch": ((n, c, *size), (0, 2, 3), (c, 1, 1)),
        "instance": ((n, c, *size), (2, 3), (c, 1, 1)),
        "layer": ((n, c, *size), (1, 2, 3), (c, 1, 1)),
        "group": ((n, 2, c, *size), (2, 3, 4), (2, c, 1, 1)),
    }[kind]
    options = {"axes": axes, "eps": 1e-3, "center": center, "correction": int(unbiased)}
    shapes = [x_shape] + [affine_shape] * parameters
    check(
        "normalize_over",
        lambda x, weight=None, bias=None: normalize_over(x, weight, bias, **options),
        shapes,
        layout,
    )


@pytest.mark.parametrize("shape", [(2, 1), (37, 10), (128, 256), (5, 3, 7), (1, 20, 100)])
def test_batch_norm_of_vectors_and_sequences(shape):
    def function(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True, eps=0.1)

    check("normalize_over", function, [shape, shape[1:2], shape[1:2]])


@pytest.mark.parametrize("axes", [(0, 2, 3), (2, 3), (1, 2, 3)])
def test_a_large_mean_or_an_outlier_costs_no_accuracy(axes):
    x = np.random.default_rng(0).normal(size=(16, 5, 20, 20)) + 1e4
    check("normalize_over", lambda x: normalize_over(x, None, None, axes=axes, eps=1e-5), [x])
    x[:, :, 0, 0] = 0
    check("normalize_over", lambda x: normalize_over(x, None, None, axes=axes, eps=1e-5), [x], tolerance=3e-4)


@generated
@given(batch_sizes, channel_counts, pairs(2, 8), layouts)
def test_apply_statistics(n, c, size, layout):
    vector = (c, 1, 1)
    arrays = [(n, c, *size), vector, np.random.default_rng(9).uniform(0.5, 2, vector), vector, vector]
    check(
        "apply_statistics",
        lambda *x: apply_statistics(*x, eps=1e-5),
        arrays,
        layout,
    )


@pytest.mark.parametrize("layout", ["row-major", "channels-last"])
@pytest.mark.parametrize("other", [(9, 33, 15, 15), (33, 1, 1), (9, 33, 1, 1), (9, 1, 1, 1), (9, 1, 15, 15), ()])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_arithmetic(name, other, layout):
    b, op = np.random.default_rng(1).uniform(1, 2, other), getattr(minidl, name)
    check(name, lambda a, b: op(a, b) + op(b, a.abs() + 1), [(9, 33, 15, 15), b], layout)


def test_arithmetic_on_operands_in_different_layouts():
    def function(a, b):
        return (a.permute(0, 3, 1, 2) * b).relu() + b

    check("mul add relu relu_gradient", function, [(9, 15, 14, 37), (9, 37, 15, 14)])


@generated
@given(st.sampled_from([6, 10, 16, 33]), pairs(12, 20))
def test_flatten_and_clone_of_channels_last(c, size):
    check("row_major_copy copy", lambda x: x.flatten(1) + x.clone().view(20, -1), [(20, c, *size)], "channels-last")


@generated
@given(batch_sizes, channel_counts, st.sampled_from([1, 300]), st.sampled_from([0, 0.1]), layouts)
def test_cross_entropy(n, classes, spread, smoothing, layout):
    rng = np.random.default_rng(0)
    labels = minidl.tensor(rng.integers(-1, classes, n))
    check(
        "cross_entropy",
        lambda x: F.cross_entropy(x, labels, ignore_index=-1, label_smoothing=smoothing),
        [spread * rng.normal(size=(n, classes))],
        layout,
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {}),
        ("Adam", {"weight_decay": 0.1, "eps": 0.01, "eps_before_correction": True}),
        ("AdamW", {"eps": 0.1}),
    ],
)
def test_adam(name, options):
    def train(dtype):
        rng = np.random.default_rng(0)
        weights = [minidl.tensor(rng.normal(size=shape), dtype, requires_grad=True) for shape in [(), (5,), (41, 33)]]
        optimizer = getattr(minidl.optim, name)(weights, lr=0.1, **options)
        for step in range(4):
            for w in weights[step % 2 :]:  # so that the step counts differ
                w.grad = minidl.tensor(rng.normal(size=w.shape), dtype)
            optimizer.step()
            optimizer.zero_grad()
        return minidl.cat([w.detach().flatten() for w in weights]).numpy()

    np.testing.assert_allclose(train(minidl.float32), train(minidl.float64), atol=2e-6)


@pytest.mark.parametrize("shape", [(40, 3, 17, 19), (1, 70, 23, 23), (700, 50, 1, 1)])
@pytest.mark.parametrize("axes", [(0, 2, 3), (0,), (2, 3), (2,), (0, 3)])
def test_sum(axes, shape):
    check("sum", lambda x: x.sum(axes), [shape], "channels-last")


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("poison", [0, np.inf, np.nan])
def test_running_statistics(poison, momentum):
    def statistics(dtype):
        norm = minidl.nn.BatchNorm1d(5, momentum=momentum).to(dtype)
        batches = np.random.default_rng(0).normal(size=(3, 7, 5))
        batches[1, 2, 4] += poison
        for batch in batches:
            norm(minidl.tensor(batch, dtype))
        return minidl.cat([buffer.flatten().double() for buffer in norm.buffers()]).numpy()

    with seam.reference_kernels():
        exact = statistics(minidl.float64)
    np.testing.assert_allclose(statistics(minidl.float32), exact, atol=1e-6)


@pytest.mark.parametrize("layout", ["row-major", "channels-last", "strided", "reversed"])
def test_batched_products_and_linear_layers_on_tokens(layout):
    for shapes in [(3, 2, 18, 33), (3, 2, 33, 70)], [(2, 1, 17, 40), (3, 40, 32)], [(1, 400, 300), (300, 37)]:
        check("matmul", lambda a, b: a @ b, shapes, layout)
    for shapes in [(2, 203, 40), (70, 40), (70,)], [(2, 3, 1500), (33, 1500), (33,)], [(4, 20), (700, 20), (700,)]:
        check("linear", F.linear, shapes, layout)


@pytest.mark.parametrize("layout", ["row-major", "channels-last", "strided"])
def test_the_gradients_of_slices_and_embeddings(layout):
    def heads(x):
        return x[1:, :, 35:].reshape(8, 61, 5, 7).transpose(1, 2).sin().transpose(1, 2).reshape(8, 61, 35)

    check("scatter", heads, [(9, 61, 70)], layout)
    ids = minidl.tensor(np.random.default_rng(0).integers(-9, 9, (20, 50)))
    check("scatter", lambda table: table[ids], [(9, 35)], layout)


@generated
@given(st.lists(st.sampled_from([1, 2, 7, 19]), min_size=1, max_size=4), st.integers(0, 3), pairs(1, 9), layouts)
def test_lookups_along_any_axis(shape, axis, counts, layout):
    axis %= len(shape)
    ids = minidl.tensor(np.random.default_rng(0).integers(-shape[axis], shape[axis], counts))
    for positions in ids, ids[:, 0]:
        key = (*[slice(None)] * axis, positions)
        check("pick scatter", lambda x, key=key: x[key], [tuple(shape)], layout)


@pytest.mark.parametrize(
    "function", [F.gelu, lambda x: F.layer_norm(x, 70), lambda x: F.rms_norm(x, (61, 70), eps=0.1)]
)
def test_one_op_of_plain_code_gets_one_kernel_for_every_length(function, monkeypatch):
    assert function(minidl.randn(9, 61, 70, requires_grad=True)).grad_fn.name in ("gelu", "normalize_over")
    check("", function, [(9, 61, 70)])
    monkeypatch.setattr("minidl.fast.cpu.single.Region", None)  # so nothing more can be planned
    check("", function, [(14, 61, 70)])


@generated
@given(
    pairs(1, 3), *[st.sampled_from([1, 7, 32, 33, 70])] * 4, st.sampled_from(["", "causal", "bool", "float"]), layouts
)
def test_attention(batch, queries, keys, features, values, masking, layout):
    shapes = [(*batch, queries, features), (*batch, keys, features), (*batch, keys, values)]
    drawn = np.random.default_rng(5).normal(size=(batch[0], 1, queries, keys))
    drawn[:, :, 0] = -np.inf  # a query that may look nowhere

    def function(q, k, v):
        mask = {"bool": minidl.tensor(drawn > -0.5), "float": minidl.tensor(drawn, q.dtype)}.get(masking)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=masking == "causal")

    check("attention", function, shapes, layout)


@pytest.mark.parametrize("layout", ["row-major", "channels-last", "reversed"])
@pytest.mark.parametrize("dim", [0, 1, 3])
def test_cat(dim, layout):
    check("cat", lambda a, b: minidl.cat([a, b, a], dim), [(3, 20, 7, 9), (3, 20, 7, 9)], layout)
