"""Exported models against onnxruntime, at batch sizes other than those they were recorded at."""

import gc
import json
import operator

import numpy as np
import pytest
from scipy import special

import minidl
from minidl import nn
from minidl.backend.seam import reference_kernels
from minidl.onnx import export
from minidl.onnx.operators import TRANSLATIONS
from minidl.tensor.primitive import Op
from minidl.training import Classifier, Settings
from minidl.training.batches import Inputs
from minidl.training.models import MODELS, build_model

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
F = nn.functional


@pytest.fixture(autouse=True)
def plain_and_seeded():
    minidl.manual_seed(0)
    with reference_kernels():
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


class Formula(nn.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


def run(path, x):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    return runtime.InferenceSession(str(path), options).run(["output"], {"input": x})[0]


@minidl.no_grad()
def used(model, shape):
    """With parameters and running statistics away from their first values, which would hide a swap."""
    for parameter in model.parameters():
        parameter += 0.3 * minidl.randn_like(parameter) * (1 if parameter.ndim == 1 else parameter.abs().mean())
    model(1 + 2 * minidl.randn(4, *shape))
    return model.eval()


@minidl.no_grad()
def check(model, shape, path):
    """Export, compare, and return the kinds of the nodes."""
    export(model, minidl.zeros(1, *shape), path)
    for size in (1, 5):
        x = minidl.randn(size, *shape)
        got, wanted = run(path, x.numpy()), model(x.clone()).numpy()
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=2e-5)
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize("norm", nn.norm_names())
def test_every_norm_goes_for_maps_tokens_and_vectors(norm, path):
    maps = [nn.Conv2d(2, 8, 3), nn.make_norm(norm, (8, 4, 5)), nn.Flatten(2)]
    tokens = [nn.make_norm(norm, 20, feature_axis=-1), nn.Flatten(), nn.Linear(160, 6), nn.make_norm(norm, 6)]
    check(used(nn.Sequential(*maps, *tokens), (2, 6, 7)), (2, 6, 7), path)


@pytest.mark.parametrize("name", ["vit:depth=1,width=16,qk_norm=rms" if name == "vit" else name for name in MODELS])
def test_every_model_goes(name, path):
    check(used(build_model(name, (3, 6, 5), 4), (3, 6, 5)), (3, 6, 5), path)


@pytest.mark.parametrize(
    ("layer", "kinds"),
    [
        (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2), "Conv"),
        (lambda: nn.ConvTranspose2d(4, 6, (3, 2), 2, (1, 0), (1, 0), groups=2), "ConvTranspose"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(120, 3)), "Reshape Gemm"),
        (lambda: nn.BatchNorm2d(4), "BatchNormalization"),
        (lambda: nn.LayerNorm((5, 6)), "LayerNormalization"),
        (lambda: nn.InstanceNorm2d(4, affine=True), "InstanceNormalization"),
        (lambda: nn.GroupNorm(2, 4), "Reshape InstanceNormalization Mul Add Reshape"),
        (lambda: nn.MaxPool2d((3, 2), 2, (1, 0)), "MaxPool Greater Cast IsNaN Where MaxPool Cast Gather Add"),
        (lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), "AveragePool"),
        (lambda: nn.spectral_norm(nn.Conv2d(4, 2, 3)), "Conv"),
        (lambda: minidl.compile(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())), "BatchNormalization Relu"),
    ],
)
def test_onnxs_own_operators_are_used(layer, kinds, path):
    assert check(used(layer(), (4, 5, 6)), (4, 5, 6), path) == [*kinds.split(), "Identity"]


class Cube(minidl.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x * x


def in_place(x):
    y = F.relu(x * 2, inplace=True)
    y += x
    total = x.new_zeros(x.shape)
    total -= y
    return total


def methods(names):
    return lambda x: minidl.stack([getattr(x, name)() for name in names.split()], 1)


TABLE = minidl.arange(12.0).view(6, 2)
FORMULAS = {
    "curves": methods("neg abs exp expm1 sin cos atan sinh cosh asinh tanh sigmoid erf sign floor ceil round"),
    "positive curves": lambda x: methods("sqrt log log1p")(x.abs() + 0.1) ** 1.5,
    "activations": lambda x: F.gelu(x) + F.elu(x) + F.mish(x) + F.relu6(4 * x) + x.minimum(x * x),
    "tests": lambda x: ((x > 0) & (x <= 1) | (x.round() == -1)) ^ ~(x.round() != 2) ^ (x >= 1) ^ (x < -2).any(1, True),
    "not finite": lambda x: x.log().isnan().long() + 2 * (1 / x.round()).isfinite(),
    "division": lambda x: x % 0.75 + x // -0.5 + (5 * x).long() // 3 + (5 * x).long() % -3 + ((5 * x).long() & 6),
    "reductions": lambda x: x.amax((1, 2)) + x.amin(1).sum(1) + x.std((1, 2)) + x.logsumexp(1).norm(dim=1),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(-1),
    "attention that may look nowhere": lambda x: F.scaled_dot_product_attention(x, x, x, x @ x.mT > 9),
    "over the batch": lambda x: x - x.mean(0) + F.batch_norm(x, None, None, training=True) / len(x),
    "ranks": lambda x: x.max(1).values + x.median(1).values + x.topk(2, 2).values.sum((1, 2))[:, None] + x.argmin(1),
    "slices": lambda x: x[:, -1, None, ::-2] + x[: len(x), 1:3, 3::-3] + x[..., 0, [3, 0]][:, None],
    "a table": lambda x: TABLE[(x > 0).sum(2)],
    "padding": lambda x: F.pad(F.pad(x, (1, 2), value=3), (2, 1), "reflect"),
    "resizing": lambda x: F.adaptive_max_pool2d(F.interpolate(x[:, None], (5, 7), mode="bilinear"), 2),
    "a pool without channels": lambda x: F.max_pool2d(x, 2, 1),
    "pools that round up": lambda x: F.max_pool2d(x, 2, ceil_mode=True) + F.avg_pool2d(x, 2, ceil_mode=True),
    "a token for each sample": lambda x: minidl.cat([TABLE.view(1, 3, 4).expand(len(x), -1, -1), x], 1),
    "the batch on other axes": lambda x: (x.view(len(x), 1, 12) * x.view(1, len(x), 12)).flatten(1).sum(1),
    "expanding": lambda x: x[:, :1].expand(x.shape).permute(2, 0, 1).double().detach().float().clone(),
    "in place": in_place,
    "a Function": Cube.apply,
    "a share of the batch size": lambda x: x * (0.1 * len(x)),
    "squeezing": lambda x: x * F.linear(x.mean(2, keepdim=True).squeeze(), minidl.eye(3)).view(-1, 3, 1),
    "room for eight samples": lambda x: x + minidl.ones(8, 3, 4)[: len(x)],
    "each sample less the one before": lambda x: minidl.cat([x[:1], x[1:] - x[:-1]]),
    "nothing": lambda x: x,
}


@pytest.mark.parametrize("function", FORMULAS.values(), ids=FORMULAS)
def test_a_users_own_formula_goes(function, path):
    check(Formula(function), (3, 4), path)


EDGES = [0, 1e-30, 1e-9, 3e-5, 0.1, 0.3, 0.75, 1, 5, 20, 80, 12582913, 1e30, np.inf]
EDGES = np.array([*EDGES, *np.negative(EDGES), np.nan])
PAIRS = np.stack(np.meshgrid(EDGES, EDGES), -1).reshape(-1, 2)
AT_THE_EDGES = {
    "log1p": (lambda x: x.log1p(), np.log1p),
    "expm1": (lambda x: x.expm1(), np.expm1),
    "sigmoid": (lambda x: x.sigmoid(), special.expit),
    "floor division": (lambda x: x[:, 0] // x[:, 1], lambda x: x[:, 0] // x[:, 1]),
    "remainder": (lambda x: x[:, 0] % x[:, 1], lambda x: x[:, 0] % x[:, 1]),
    "amax": (lambda x: x.amax(1), lambda x: x.max(1)),
    "amin": (lambda x: x.amin(1), lambda x: x.min(1)),
    "max of all": (lambda x: x.max(), np.max),
    "max with its place": (lambda x: x.max(1).values, lambda x: x.max(1)),
    "argmax": (lambda x: x.argmax(1), lambda x: x.argmax(1)),
    "argmin": (lambda x: x.argmin(1), lambda x: x.argmin(1)),
    "argmax of all": (lambda x: x.argmax(), np.argmax),
    "maximum": (lambda x: x[:, 0].maximum(x[:, 1]), lambda x: x.max(1)),
    "relu": (lambda x: x.relu(), lambda x: x.clip(0)),
    "sort": (lambda x: x.sort(1).values, np.sort),
    "max pool": (lambda x: F.max_pool2d(x[:, None], (1, 2)).flatten(), lambda x: x.max(1)),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("function", "oracle"), AT_THE_EDGES.values(), ids=AT_THE_EDGES)
def test_tiny_huge_and_nan_values_come_out_as_in_numpy(function, oracle, dtype, path):
    x = PAIRS.astype(dtype)
    export(Formula(function), minidl.tensor(np.ones((1, 2), dtype)), path)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(path, x), oracle(x), rtol=4 * np.finfo(dtype).eps)


def test_every_translation_is_of_an_op_that_exists():
    assert set(TRANSLATIONS) - {each.name for each in gc.get_objects() if type(each).__mro__[-2:-1] == (Op,)} == set()


def test_tokens_go_in_as_integers(path):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))
    export(model, minidl.tensor([[1, 5, 2]]), path)
    tokens = minidl.tensor([[8, 0, 3], [4, 4, 7]])
    np.testing.assert_allclose(run(path, tokens.numpy()), model(tokens).detach().numpy(), atol=1e-6)


def through_a_view(x):
    x.view(-1).mul_(2)
    return x + 1


def assigning(x):
    x[:, 0] = 0
    return x


def swapping_data(x):
    x.data = x * 2
    return x + 1


def through_the_array(x):
    x.array[:, 0] = 2
    return x + 1


REFUSALS = {
    "the op solve in Formula .layer 1.": lambda x: minidl.linalg.inv(x @ x.mT + minidl.eye(3)),
    "the op assign": assigning,
    "the op draw.*random numbers": lambda x: x + minidl.randn(4),
    "Formula .layer 1.: it reads values": lambda x: x if x.sum() > -1e9 else -x,
    "Formula.*reads values.*array": lambda x: x * float(x.array.std()),
    "Formula.*reads values.*numpy": lambda x: x + minidl.tensor(np.sort(x)),
    "Formula .layer 1.: it reads.*numpy": lambda x: x * minidl.tensor(x.numpy() < 99),
    "the op nonzero": lambda x: x.flatten()[x.flatten() > 0.1],
    "the op add.*through a view": through_a_view,
    "the op add.*or .data": swapping_data,
    "Formula.*or .array": through_the_array,
    "no loop over its samples": lambda x: minidl.stack([sample * 2 for sample in x]),
}


@pytest.mark.parametrize(("message", "function"), REFUSALS.items(), ids=REFUSALS)
def test_what_cannot_go_is_refused_by_name_and_nothing_is_lost(message, function, path):
    path.write_text("an earlier export")
    with pytest.raises(ValueError, match=f"cannot export.*{message}"):
        export(nn.Sequential(nn.ReLU(), Formula(function)), minidl.zeros(2, 3, 4), path)
    assert path.read_text() == "an earlier export"


BY_BATCH_SIZE = {
    "a largest count": lambda x: x / min(len(x), 16),
    "a smallest count": lambda x: x / max(len(x), 2),
    "the first samples": lambda x: x - x[:32].mean(0),
    "the last of very many": lambda x: x - x[-2000:].mean(0),
    "ghost batches": lambda x: minidl.cat([part - part.mean(0) for part in x.split(64)]),
    "another way for one sample": lambda x: x - x.mean(0) if len(x) > 1 else x,
    "another way for many": lambda x: x if len(x) < 50 else x / x.max().item(),
}


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize("function", BY_BATCH_SIZE.values(), ids=BY_BATCH_SIZE)
def test_a_limit_on_the_batch_size_is_refused_whatever_the_example(function, size, path):
    with pytest.raises(ValueError, match=r"cannot export.*(limit on the batch|test of its size|reads values)"):
        export(Formula(function), minidl.randn(size, 3), path)


@pytest.mark.parametrize("size", [2, 100, 5000])
def test_a_case_for_the_examples_own_size_is_refused(size, path):
    with pytest.raises(ValueError, match="no test of its size"):
        export(Formula(lambda x: -x if len(x) == size else x), minidl.randn(size, 3), path)


def steps(names, step):
    return {name: step(name) for name in names.split()}


ONE_STEP = {
    **steps("neg abs exp expm1 log log1p sqrt sin cos atan sinh cosh asinh tanh sigmoid erf", operator.methodcaller),
    **steps("relu sign floor round isnan isfinite sum argsort", operator.methodcaller),
    **steps("amax amin argmax argmin any softmax std", lambda name: operator.methodcaller(name, 1)),
    **steps(
        "add sub mul truediv floordiv mod pow matmul lt ge eq and_ xor",
        lambda name: lambda x: getattr(operator, name)(x, x.flip(1)),
    ),
    "softplus": F.softplus,
    "gelu": F.gelu,
    "silu": F.silu,
    "maximum": lambda x: x.maximum(x.flip(1)),
    "minimum": lambda x: x.minimum(x.flip(1)),
    "masked_fill": lambda x: x.masked_fill(x.flip(1).float() > 1, False),
    "linear": lambda x: F.linear(x.flatten(1), x.new_ones(2, 64)).relu(),
    "scaled product": lambda x: x @ x.mT / 2,
    "conv": lambda x: F.conv2d(x, x.new_ones(2, 4, 3, 3)),
    "transposed conv": lambda x: F.conv_transpose2d(x, x.new_ones(4, 2, 3, 3)),
    "max pool": lambda x: F.max_pool2d(x, 2),
    "average pool": lambda x: F.avg_pool2d(x, 2),
    "batch norm": lambda x: F.batch_norm(x, x.new_zeros(4), x.new_ones(4)),
    "group norm": lambda x: F.group_norm(x, 2),
    "layer norm": lambda x: F.layer_norm(x + x.flip(1), (4,)),
    "rms norm": lambda x: x / ((x**2).mean(-1, keepdim=True) + 1e-5).sqrt() * x.new_ones(4),
}


@pytest.mark.parametrize("dtype", [np.dtype(code).name for code in "ed?bBhHiIqQ"])
def test_in_any_dtype_a_file_runs_or_is_refused_with_a_remedy(dtype, path, monkeypatch):
    monkeypatch.setattr("minidl.onnx.samples._LARGE", ())
    x, written = np.random.default_rng(0).integers(1, 4, (3, 4, 4, 4)).astype(dtype), []
    for name, function in ONE_STEP.items():
        try:
            wanted = function(minidl.tensor(x)).numpy()
        except (TypeError, ValueError):  # minidl itself has no such op for this dtype
            continue
        try:
            export(Formula(function), minidl.tensor(x), path)
        except ValueError as error:
            assert ".float()" in str(error) or ".long()" in str(error), name
        else:
            np.testing.assert_allclose(run(path, x), wanted, rtol=1e-2, atol=1e-3, err_msg=name)
            written.append(name)
    assert "masked_fill" in written or dtype in ("int16", "uint16", "uint32", "uint64")
    assert len(written) > 20


def test_a_float64_convolution_is_refused_and_its_remedy_works(path):
    model, x = nn.Sequential(nn.Conv2d(1, 2, 3), nn.GELU()).double(), minidl.randn(2, 1, 4, 4)
    with pytest.raises(ValueError, match=r"Conv2d .layer 0.: onnxruntime has no Conv for float64.*model.float"):
        export(model, x.double(), path)
    assert not path.exists()
    check(model.float(), (1, 4, 4), path)


def test_a_model_in_training_is_exported_as_in_evaluation_and_left_as_it_was(device, path):
    model = used(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()), (3,))
    x = minidl.randn(2, 3)
    wanted, statistics = model(x).detach().numpy(), model[1].running_mean.tolist()
    export(model.train().to(device), x.to(device), path)
    np.testing.assert_allclose(run(path, x.numpy()), wanted, atol=1e-6)
    assert model[2].training and model[1].running_mean.tolist() == statistics
    assert {"0.weight", "1.running_var"} <= {constant.name for constant in onnx.load(path).graph.initializer}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_classifiers_file_takes_pixels_and_names_the_classes(dtype, path):
    inputs, classes = Inputs((3, 4, 5), (0.1, 0.5, 0.7), (0.2, 0.3, 0.1)), ["猫", 'a,"b"']
    classifier = Classifier.untrained(Settings(dtype=dtype), inputs, classes)
    classifier.export(path)
    images = np.random.default_rng(0).integers(256, size=(2, 3, 4, 5), dtype=np.uint8)
    scores = minidl.tensor(run(path, images.astype(np.float32)))
    np.testing.assert_allclose(scores.log_softmax(1).numpy(), classifier.log_probabilities(images), atol=1e-5)
    file = onnx.load(path)
    assert json.loads({entry.key: entry.value for entry in file.metadata_props}["classes"]) == classes
    assert [n.dim_param or n.dim_value for n in file.graph.output[0].type.tensor_type.shape.dim] == ["batch", 2]
    assert next(classifier.model.parameters()).dtype == dtype


class TokensAndKinds(nn.Module):
    def __init__(self):
        self.word, self.kind = nn.Embedding(9, 4), nn.Embedding(2, 4)

    def forward(self, ids):
        h = self.word(ids) + self.kind(minidl.zeros_like(ids))
        return h[minidl.arange(len(h)), ids.argmax(1)]


def test_an_index_is_known_by_its_origin_and_not_by_its_values(path):
    model, ids = TokensAndKinds(), np.random.default_rng(0).integers(9, size=(7, 5))
    minidl.onnx.export(model, minidl.zeros(1, 5).long(), path)
    (found,) = pytest.importorskip("onnxruntime").InferenceSession(path).run(None, {"input": ids})
    np.testing.assert_allclose(found, model(minidl.tensor(ids)).detach().numpy(), atol=1e-6)
