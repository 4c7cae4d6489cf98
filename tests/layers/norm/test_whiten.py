"""Decorrelated batch norm and Derf, against SciPy."""

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import minidl
from minidl import linalg, nn
from minidl.autograd import gradcheck, gradgradcheck


def test_whitening_is_the_inverse_square_root_of_each_groups_covariance():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(50 * 3, 6)) @ rng.normal(size=(6, 6)) + 2
    x = minidl.tensor(rows.reshape(50, 3, 6).transpose(0, 2, 1))
    norm = nn.make_norm("whiten:groups=2,momentum=1", (6, 3)).double()
    for training, correction in ((True, 0), (False, 1)):
        groups = np.split(rows - rows.mean(0), 2, 1)
        expected = [
            g @ np.linalg.inv(scipy.linalg.sqrtm(np.cov(g.T, ddof=correction) + 1e-5 * np.eye(3))) for g in groups
        ]
        found = norm.train(training)(x).detach().numpy().transpose(0, 2, 1).reshape(-1, 6)
        np.testing.assert_allclose(found, np.hstack(expected), atol=1e-7)


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
@pytest.mark.parametrize(
    "rows", [scipy.linalg.hadamard(8)[:, 1:5], [[1, 2, 0, 1], [0, 1, 3, 1]]], ids=["white", "rank 1"]
)
def test_whitening_has_the_right_derivatives_where_eigenvalues_repeat(rows, check):
    norm = nn.make_norm("whiten:eps=0.1", 4).double()
    assert check(norm, minidl.tensor(np.array(rows, float), requires_grad=True))


def test_a_batch_with_nan_gives_nan_and_leaves_the_running_statistics():
    norm, x = nn.make_norm("whiten", 4), minidl.randn(9, 4)
    x[0, 0] = minidl.nan
    assert norm(x).isnan().all() and not norm.running_mean.any() and norm.running_covariance.isfinite().all()


def test_derf():
    norm, x = nn.make_norm("derf", (3, 2)), minidl.randn(4, 3, 2)
    assert (norm.alpha.item(), norm.shift.item()) == (0.5, 0)
    norm.shift.data.fill_(0.3), norm.weight.data.fill_(2), norm.bias.data.fill_(-1)
    np.testing.assert_allclose(norm(x).detach(), 2 * scipy.special.erf(0.5 * x.numpy() + 0.3) - 1, atol=1e-6)


def test_where_eigenvalues_repeat_theirs_is_the_only_gradient_and_the_others_are_loud():
    a = minidl.eye(3).requires_grad_()
    values, vectors = linalg.eigh(a)
    assert minidl.allclose(minidl.autograd.grad(values.square().sum(), a, retain_graph=True)[0], 2 * a)
    assert not minidl.autograd.grad((vectors * values @ vectors.mT)[0, 1], a)[0].isfinite().all()


def test_linalg_names_what_it_cannot_do():
    with pytest.raises(ValueError, match="singular"):
        linalg.inv(minidl.ones(2, 2))
    with pytest.raises(ValueError, match="positive definite"):
        linalg.cholesky(-minidl.eye(2))
    u = linalg.svd(minidl.randn(4, 2, requires_grad=True)).U
    assert minidl.allclose(u @ u.mT, minidl.eye(4), atol=1e-5)
    with pytest.raises(RuntimeError, match="full_matrices=False"):
        u.sum().backward()
