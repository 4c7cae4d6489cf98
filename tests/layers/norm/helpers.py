"""What the norm tests share."""

import numpy as np

import minidl


def draw(*shape, seed=0, dtype=minidl.float64, device="cpu", requires_grad=False):
    return minidl.tensor(np.random.default_rng(seed).normal(size=shape), dtype, device, requires_grad)


def values(x):
    """A copy of a minidl or PyTorch tensor as a NumPy array."""
    return x.detach().cpu().numpy().copy()


def assert_close(got, want, tolerance=1e-9):
    got, want = (values(x) if hasattr(x, "detach") else np.asarray(x) for x in (got, want))
    np.testing.assert_allclose(got, want, tolerance, tolerance, equal_nan=False)


def snapshot(module):
    return {name: values(value).tolist() for name, value in module.state_dict().items()}


def scrambled(module, seed=1):
    """The module with a random state, since a weight of 1 and a bias of 0 would hide most mistakes."""
    rng = np.random.default_rng(seed)
    for value in module.state_dict().values():
        if value.is_floating_point():
            value.copy_(minidl.tensor(rng.uniform(0.5, 1.5, value.shape)))
    return module


def assert_same_as_torch(ours, theirs, shape, device, steps=2):
    """From one state, both layers agree in outputs, gradients and buffers, in training and then in evaluation."""
    import torch

    ours, theirs = scrambled(ours.double().to(device)), theirs.double()
    theirs.load_state_dict({name: torch.tensor(values(value)) for name, value in ours.state_dict().items()})
    for step in range(steps + 1):
        x = (2 * draw(*shape, seed=step, device=device) + 1).requires_grad_()
        their_x = torch.tensor(values(x), requires_grad=True)
        y, their_y = ours.train(step < steps)(x), theirs.train(step < steps)(their_x)
        dy = draw(*y.shape, seed=9, device=device)
        y.backward(dy)
        their_y.backward(torch.tensor(values(dy)))
        assert_close(y, their_y)
        assert_close(x.grad, their_x.grad)
    their_parameters, their_state = dict(theirs.named_parameters()), theirs.state_dict()
    for name, parameter in ours.named_parameters():
        assert_close(parameter.grad, their_parameters[name].grad)
    for name, value in ours.state_dict().items():
        assert_close(value, their_state[name])
