"""Each fast kernel against the reference on the CPU. On the stand-in, the .cu sources themselves run."""

import importlib

import numpy as np
import pytest

import minidl
from minidl import optim
from minidl.backend import seam
from minidl.layers import functional as F
from minidl.layers.norm.running import update_running
from minidl.ops.normalization import normalize_over
from tests.fast.cuda import emulator

TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-12}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES)


def planning():
    """It can be imported only beside CuPy or its stand-in."""
    return importlib.import_module("minidl.fast.cuda.planning")


@pytest.fixture
def used(cuda_device, request, monkeypatch):
    """The names of the fast kernels that have run on the GPU."""
    if "standin" in request.node.callspec.params.values() and not emulator.is_available():
        pytest.skip("running the kernels on the CPU needs g++ 12 or later")
    names, find = set(), seam.find

    def noting(name, arrays, settings):
        if function := find(name, arrays, settings):
            names.add(name)
        return function

    monkeypatch.setattr(seam, "find", noting)
    return names


def draw(shape, dtype, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def results(function, arrays, device):
    """The outputs, then the gradients of the float inputs."""
    inputs = [a if a is None else minidl.tensor(a, device=device, requires_grad=a.dtype.kind == "f") for a in arrays]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    outputs[0].backward(minidl.tensor(draw(outputs[0].shape, outputs[0].dtype, seed=9), device=device))
    grads = [x.grad for x in inputs if x is not None and x.requires_grad]
    return [x.detach().cpu().numpy() for x in (*outputs, *grads)]


def compare(function, *arrays, tolerance=None):
    with seam.reference_kernels():
        expected = results(function, arrays, "cpu")
    for got, want in zip(results(function, arrays, "cuda"), expected, strict=True):
        size = np.abs(want[np.isfinite(want)]).max(initial=1e-2)
        limit = (tolerance or TOLERANCES[arrays[0].dtype.name]) * float(size)
        np.testing.assert_allclose(got, want, rtol=0, atol=limit, strict=True)


NORMS = {  # x, axes, the weight's shape, settings
    "batch": ((3, 8, 4, 6), (0, 2, 3), (8, 1, 1), {}),
    "batch, relu, pool": ((3, 8, 4, 6), (0, 2, 3), (8, 1, 1), {"relu": True, "pool": True}),
    "batch, pool leaves a row": ((2, 8, 5, 4), (0, 2, 3), (8, 1, 1), {"relu": True, "pool": True}),
    "batch, odd channels, many blocks": ((5, 3, 12, 10), (0, 2, 3), (3, 1, 1), {"relu": True}),
    "batch of vectors, several tiles": ((70, 264), (0,), (264,), {"correction": 1}),
    "per activation": ((5, 2, 3, 4), (0,), (2, 3, 4), {}),
    "group, pool": ((2, 4, 6, 4, 2), (2, 3, 4), (4, 6, 1, 1), {"pool": True}),
    "group, no weight": ((2, 2, 4, 3, 5), (2, 3, 4), None, {}),
    "instance": ((2, 8, 3, 5), (2, 3), None, {}),
    "layer, pool": ((3, 2, 4, 6), (1, 2, 3), (2, 4, 6), {"relu": True, "pool": True}),
    "layer over tokens": ((2, 3, 16), (2,), (16,), {}),
    "layer, many long rows": ((70, 2056), (1,), (2056,), {"relu": True, "correction": 1}),
    "groups of a vector": ((5, 3, 8), (2,), (3, 8), {}),
    "over channels": ((2, 8, 3, 2), (1,), (8, 1, 1), {}),
    "rms": ((3, 7), (1,), (7,), {"center": False}),
    "one weight for all": ((4, 3, 5), (0, 2), (), {}),
}


@each_dtype
@pytest.mark.parametrize(("shape", "axes", "affine", "settings"), NORMS.values(), ids=NORMS)
def test_normalize(shape, axes, affine, settings, dtype, used):
    real = np.promote_types(dtype, np.float32)
    weight, bias = (None if affine is None else draw(affine, real, seed) for seed in (1, 2))
    compare(
        lambda *t: planning().normalize_over_and_more(*t, axes=axes, eps=1e-3, **settings),
        draw(shape, dtype) + 2,
        weight,
        bias,
    )
    assert "normalize_over_and_more" in used


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("outlier", [0, 1e3])
def test_a_large_mean_or_a_wild_first_value_costs_no_precision(outlier, by_rows, used):
    x = draw((4000, 4), "float32") + 1e4
    x[0] += outlier
    given = minidl.tensor(x.T if by_rows else x, device="cuda")
    y, _, var = normalize_over(given, None, None, axes=(int(by_rows),), eps=0)
    exact = x.astype(float)
    np.testing.assert_allclose(var.flatten().tolist(), exact.var(0), rtol=2e-6)
    np.testing.assert_allclose((y.T if by_rows else y).tolist(), (exact - exact.mean(0)) / exact.std(0), 2e-6, 2e-6)


def test_ties_and_nan_pass_through_a_fused_norm_as_through_the_layers(used):
    x = draw((2, 4, 4, 4), "float32").round()
    x[0, 1, 2, 3] = np.nan
    compare(
        lambda x: planning().normalize_over_and_more(x, None, None, axes=(0, 2, 3), eps=1e-5, relu=True, pool=True), x
    )


@each_dtype
@pytest.mark.parametrize(
    ("shape", "given", "settings"),
    [((3, 8, 4, 6), (8, 1, 1), {"relu": True, "pool": True}), ((5, 3), (1, 3), {}), ((2, 4, 3), (2, 4, 1), {})],
)
def test_apply_statistics(shape, given, settings, dtype, used):
    mean, spread, weight, bias = (draw(given, np.promote_types(dtype, np.float32), seed) for seed in range(1, 5))
    x = draw(shape, dtype)
    compare(lambda *t: planning().apply_statistics_and_more(*t, eps=0.1, **settings), x, mean, spread**2, weight, bias)
    compare(lambda *t: planning().apply_statistics_and_more(*t, eps=0.1, **settings), x, mean, spread**2, None, None)
    assert "apply_statistics_and_more" in used


@pytest.mark.parametrize("momentum", [0.1, None])
def test_running_statistics_skip_a_bad_batch(momentum, used):
    def run(device):
        state = minidl.zeros(300, device=device), minidl.ones(300, device=device), minidl.tensor(0, device=device)
        for seed in range(4):
            mean, var = draw((2, 300), "float32", seed)
            var[299] = np.inf if seed == 1 else 1
            batch = minidl.tensor(mean, device=device), minidl.tensor(var, device=device)
            update_running(*state, *batch, momentum=momentum, var_scale=1.5)
        return np.hstack([x.tolist() for x in state])

    with seam.reference_kernels():
        expected = run("cpu")
    np.testing.assert_allclose(run("cuda"), expected, atol=1e-6)
    assert "update_running" in used


def test_more_norms_than_one_launch_takes(used):
    norms = minidl.nn.Sequential(*(minidl.nn.BatchNorm1d(1, momentum=n / 62) for n in range(62))).cuda()
    step = minidl.capture(lambda x: [norm(x) for norm in norms])
    for _ in range(2):
        step(minidl.ones(2, 1, device="cuda"))
    assert [norm.running_mean.item() for norm in norms] == pytest.approx([1 - (1 - n / 62) ** 2 for n in range(62)])


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8"])
def test_integers_are_added_by_index(dtype, used):
    values = np.array([-(2**40) - 1, 3, 7]).astype(dtype)
    x, places = minidl.tensor(values, device="cuda"), minidl.tensor([2, 0, 2], device="cuda")
    np.testing.assert_array_equal(
        x.index_add(0, places, x).cpu(), values + np.array([values[1], 0, values[::2].sum(dtype=dtype)], dtype)
    )
    assert "scatter" in used


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 2, 1, 0)])
def test_sum_over_every_set_of_axes(order, dtype, used):
    for axes in [[axis for axis in range(4) if chosen >> axis & 1] for chosen in range(1, 16)]:
        compare(lambda x, axes=axes: x.permute(order).sum(axes), draw((3, 1, 5, 8), dtype))
    compare(lambda x: x.permute(order).sum((0, 2)), draw((40, 3, 50, 4), dtype))
    assert "sum" in used


@each_dtype
@pytest.mark.parametrize("other", [(2, 8, 3, 5), (8, 1, 1), (5,), (1,), (2, 1, 1, 1)])
def test_add_and_relu_on_channels_last_memory(other, dtype, used):
    x = draw((2, 3, 5, 8), dtype)
    x[0, 0, 0, :2] = np.nan, 0
    compare(lambda x, b: (x.permute(0, 3, 1, 2).relu() + b).relu(), x, draw(other, dtype))
    assert {"relu", "relu_gradient"} <= used and ("add" in used) == (other in [(2, 8, 3, 5), (8, 1, 1), (1,)])


def test_a_slice_that_is_not_aligned(used):
    compare(lambda x: x[1:9].relu() + x[2:], draw((10,), "float32"))


POOLS = {
    "max": lambda x: F.max_pool2d(x, 2),
    "max, overlapping": lambda x: F.max_pool2d(x, (3, 2), (2, 1), 1),
    "max, dilated": lambda x: F.max_pool2d(x, 2, 1, 1, (2, 3)),
    "average": lambda x: F.avg_pool2d(x, (3, 2), (2, 3), 1),
    "average inside": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
}


@each_dtype
@pytest.mark.parametrize("shape", [(2, 8, 5, 7), (3, 6, 5)])
@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_pooling(pool, shape, dtype, used):
    x = draw(shape, dtype).round(1)
    x.flat[11] = np.nan
    compare(pool, x)
    assert used & {"max_pool", "avg_pool"}


@each_dtype
@pytest.mark.parametrize("shape", [(300, 3), (5, 300)])
@pytest.mark.parametrize(
    "settings", [{}, {"reduction": "sum", "label_smoothing": 0.2}, {"reduction": "none", "ignore_index": 1}]
)
def test_cross_entropy(settings, shape, dtype, used):
    labels = np.arange(shape[0], dtype=np.int32) % 3
    labels[2] = settings.get("ignore_index", -100)
    compare(lambda x, y: F.cross_entropy(x, y, **settings), draw(shape, dtype) * 3 + 100, labels)
    assert "cross_entropy" in used


def test_cross_entropy_with_masked_logits_or_no_label(used):
    logits = np.array([[0, -np.inf, 1], [2, 3, -np.inf]], np.float32)
    compare(F.cross_entropy, logits, np.array([0, 1]))
    compare(F.cross_entropy, logits, np.array([-100, -100]))


@each_dtype
@pytest.mark.parametrize(
    ("a", "b"), [((3, 4), (4, 5)), ((1, 4), (4, 1)), ((3, 4), (2, 4, 5)), ((2, 1, 3, 4), (6, 4, 5)), ((3, 0), (0, 2))]
)
def test_matmul(a, b, dtype, used):
    compare(minidl.matmul, draw(a, dtype), draw(b, dtype))
    compare(lambda a, b: b.mT[..., ::2, :] @ a.mT, draw(a, dtype), draw(b, dtype))
    assert "matrix_product" in used


@each_dtype
@pytest.mark.parametrize(
    "settings", [{}, {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}, {"groups": 2, "stride": 3}]
)
def test_convolution(settings, dtype, used):
    weight = draw((6, 4 // settings.get("groups", 1), 3, 2), dtype)
    compare(lambda *t: F.conv2d(*t, **settings), draw((2, 4, 7, 9), dtype), weight, draw((6,), dtype))
    assert ({"conv2d", "conv2d_input_gradient", "conv2d_weight_gradient"} <= used) == (dtype != "float64")


def test_a_convolution_under_autocast_gives_a_row_major_float32_gradient(used):
    x, w = draw((2, 4, 5, 5), "float32"), draw((6, 4, 3, 2), "float32")
    compare(minidl.autocast()(lambda w: F.conv2d(minidl.tensor(x, device=w.device), w)), w, tolerance=4e-3)
    w = minidl.tensor(w, device="cuda", requires_grad=True)
    with minidl.autocast():
        y = F.conv2d(minidl.tensor(x, device="cuda"), w)
    w.data.zero_()  # the backward pass has the float16 copy
    y.sum().backward()
    assert "for_convolution" in used and w.grad.is_contiguous() and w.grad.dtype == minidl.float32


@pytest.mark.parametrize(
    ("name", "settings"),
    [("SGD", {"momentum": 0.9}), ("Adam", {"eps": 0.1, "eps_before_correction": True}), ("AdamW", {})],
)
def test_more_parameters_than_one_launch_takes(name, settings, used):
    def run(device):
        params = [
            minidl.tensor(draw((n,), "float32"), device=device, requires_grad=True) for n in [*range(1, 86), 2500]
        ]
        optimizer, scaler = getattr(optim, name)(params, lr=0.1, **settings), optim.GradScaler(init_scale=4)
        for step in range(3):
            for p in params:
                p.grad = minidl.tensor(draw(p.shape, "float32", step + 1), device=device)
            params[-1].grad[-1] = np.nan if step == 1 else 1
            scaler.step(optimizer)
            scaler.update()
        return np.hstack([p.tolist() for p in params])

    with seam.reference_kernels():
        expected = run("cpu")
    np.testing.assert_allclose(run("cuda"), expected, atol=1e-6)
    assert "unscale" in used and used & {"sgd_update", "adam_update"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_random_draws_equal_the_reference(dtype, used):
    def draws():
        minidl.manual_seed(3)
        return minidl.rand(3, 100, dtype=dtype, device="cuda").tolist()

    with seam.reference_kernels():
        expected = draws()
    assert draws() == expected and "fill_uniform" in used
