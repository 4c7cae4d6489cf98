"""N captured calls must equal N plain calls. On the stand-in a replay runs only the recorded array work."""

import types

import numpy as np
import pytest

import minidl
from benchmarks import workloads
from minidl import nn, optim
from minidl.fast.capture import capture
from minidl.layers import functional as F

CPU_NUMBER = minidl.tensor(1.0)  # its owner may change it, which no replay would follow


def batch(seed, device, size=6, shape=(2, 4, 4)):
    rng = np.random.default_rng(seed)
    images = minidl.tensor(rng.normal(size=(size, *shape)), minidl.float32, device)
    return images, minidl.tensor(rng.integers(3, size=size), device=device)


def network(device, norm="batch"):
    body = nn.Conv2d(2, 8, 3, padding=1), nn.make_norm(norm, (8, 4, 4)), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*body, nn.Flatten(), nn.Dropout(0.3), nn.Linear(32, 3)).to(device)


def trainer(model, optimizer, scaler=None):
    scaler = scaler or optim.GradScaler(enabled=False)

    def step(x, labels):
        optimizer.zero_grad()
        with minidl.autocast(enabled=scaler.is_enabled()):
            loss = F.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return step


def assert_same_as_plain(program, device, python_calls):
    """`program(wrap)` returns tensors. Its steps must run as Python only `python_calls` times when captured."""
    calls = []

    def counted(step):
        return capture(lambda *args, **kwargs: (calls.append(1), step(*args, **kwargs))[1])

    outcomes = []
    for wrap in (lambda step: step, counted):
        minidl.manual_seed(0)
        outcomes.append([x.detach().cpu().numpy() for x in program(wrap)] + [minidl.rand(1).numpy()])
    for plain, captured in zip(*outcomes, strict=True):
        np.testing.assert_allclose(captured, plain, rtol=1e-4, atol=2e-5, equal_nan=False)
    assert device == "cpu" or len(calls) == python_calls


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adadelta"])
def test_training_under_a_schedule(name, scaled, device):
    def program(wrap):
        model, scaler = network(device), optim.GradScaler(init_scale=64, growth_interval=2, enabled=scaled)
        model[0].bias = None  # before a norm its gradient is rounding noise, which these optimizers magnify
        optimizer = getattr(optim, name)(model.parameters())
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=7, cycle_momentum=name != "Adadelta")
        step, losses = wrap(trainer(model, optimizer, scaler)), []
        for seed in range(7):
            x, labels = batch(seed, device)
            if scaled and seed == 3:
                step(x * np.inf, labels)
            else:
                losses.append(step(x, labels))
            schedule.step()
        state = [value for entry in optimizer.state.values() for value in entry.values()]
        grads = [p.grad for p in model.parameters()]
        return [*losses, *model.state_dict().values(), *state, *grads, minidl.tensor(scaler.get_scale())]

    assert_same_as_plain(program, device, python_calls=2)


@pytest.mark.parametrize("norm", [name for name in nn.norm_names() if name != "whiten"])  # eigh needs the host
def test_every_norm(norm, cuda_device):
    def program(wrap):
        model = network(cuda_device, norm)
        step = wrap(trainer(model, optim.SGD(model.parameters(), 0.1)))
        return [step(*batch(seed, cuda_device)) for seed in range(4)] + list(model.state_dict().values())

    assert_same_as_plain(program, cuda_device, python_calls=2)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_a_workload_trains_as_on_the_cpu(name, cuda_device):
    def losses(device):
        minidl.manual_seed(0)
        model = workloads.build(nn, name).to(device)
        step = capture(trainer(model, optim.SGD(model.parameters(), 1e-3)))
        return [step(*batch(seed, device, 4, (1, 28, 28))).item() for seed in range(3)]

    np.testing.assert_allclose(losses(cuda_device), losses("cpu"), rtol=1e-3)


def test_shapes_modes_and_blocks_get_graphs_of_their_own(cuda_device):
    def program(wrap):
        model, results = network(cuda_device), []
        predict = wrap(lambda x: {"logits": model(x)})
        for seed in range(3):
            for size, training, half in [(6, True, False), (4, True, False), (6, False, False), (6, True, True)]:
                model[1].train(training)  # a layer that Sequential fuses, and never calls
                with minidl.autocast(enabled=half):
                    results.append(predict(batch(seed, cuda_device, size)[0])["logits"])
        return results + list(model.buffers())

    assert_same_as_plain(program, cuda_device, python_calls=8)


def test_steps_that_set_the_mode_themselves(cuda_device):
    def program(wrap):
        model, results = network(cuda_device), []
        train, test = wrap(lambda x: model.train()(x)), wrap(lambda x: model.eval()(x))
        for seed in range(5):
            for step in (test, train):
                results += [step(batch(seed, cuda_device)[0]), minidl.tensor(model.training)]
        return results

    assert_same_as_plain(program, cuda_device, python_calls=4)


def test_assignments_to_buffers_and_data_advance(cuda_device):
    class Drifting(nn.Module):
        def __init__(self):
            self.weight = nn.Parameter(minidl.ones(4))
            self.register_buffer("last", minidl.ones(4))
            self.register_buffer("older", minidl.ones(4))

        def forward(self, x):
            y = x * self.weight * self.last + self.older
            self.older, self.last = self.last, x.mean((0, 1, 2))  # the backward pass still needs the old one
            return y

    def program(wrap):
        layer = Drifting().to(cuda_device)

        @wrap
        def step(x):
            layer.weight.grad = None
            nn.MSELoss()(layer(x), x).backward()
            layer.weight.data = layer.weight.data - 0.1 * layer.weight.grad

        for seed in range(7):
            step(batch(seed, cuda_device, size=2 + seed % 2)[0])
        return layer.state_dict().values()

    assert_same_as_plain(program, cuda_device, python_calls=4)


def test_an_optimizer_that_keeps_the_previous_weights(cuda_device):
    class HeavyBall(optim.Optimizer):
        def step(self):
            for p in self.param_groups[0]["params"]:
                push = p.data - self.state[p].get("previous", p.data)
                self.state[p]["previous"] = p.data
                p.data = p.data - 0.1 * p.grad + 0.5 * push

    def program(wrap):
        model = network(cuda_device)
        optimizer = HeavyBall(model.parameters(), {})
        step = wrap(trainer(model, optimizer))
        return [step(*batch(seed, cuda_device)) for seed in range(6)]

    assert_same_as_plain(program, cuda_device, python_calls=2)


def test_statistics_held_inside_or_around_a_step(cuda_device):
    def program(wrap):
        model, results = network(cuda_device), []

        @wrap
        def step(x):
            with nn.hold_statistics(model):
                shifted = model(x + 1)
            return shifted + model(x)

        results += [step(batch(seed, cuda_device)[0]) for seed in range(4)]
        with nn.hold_statistics(model):
            results.append(step(batch(4, cuda_device)[0]))
        results += [step(batch(seed, cuda_device)[0]) for seed in range(5, 8)]
        return results + list(model.buffers())

    assert_same_as_plain(program, cuda_device, python_calls=4)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_pass_between_steps_and_plain_code(set_to_none, cuda_device):
    def program(wrap):
        model = network(cuda_device)
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.5)
        accumulate, update = wrap(lambda x, y: F.cross_entropy(model(x), y).backward()), wrap(optimizer.step)
        for seed in range(8):
            accumulate(*batch(seed, cuda_device))
            if seed % 2:
                model[6].bias.grad = model[6].bias.grad * 2
                update()
                optimizer.zero_grad(set_to_none)
        return model.parameters()

    assert_same_as_plain(program, cuda_device, python_calls=6 if set_to_none else 5)


CHANGES = {
    "setting": lambda model, optimizer: setattr(model[5], "p", 0.6),
    "frozen layer": lambda model, optimizer: model[0].requires_grad_(False),
    "new memory": lambda model, optimizer: setattr(model[6].weight, "data", model[6].weight.data * 2),
    "new buffer": lambda model, optimizer: setattr(model[1], "running_var", model[1].running_var * 2),
    "hook": lambda model, optimizer: model[2].register_forward_hook(lambda layer, args, y: y * 2),
    "equal buffer": lambda model, optimizer: setattr(model[1], "num_batches_tracked", model[1].num_batches_tracked + 0),
    "new layer": lambda model, optimizer: model.append(nn.Tanh()),
    "decay": lambda model, optimizer: optimizer.param_groups[0].update(weight_decay=0.5),
    "loaded state": lambda model, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_from_outside_leads_to_a_new_graph(change, cuda_device):
    def program(wrap):
        model = network(cuda_device)
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.5)
        step = wrap(trainer(model, optimizer))
        for seed in range(8):
            step(*batch(seed, cuda_device))
            if seed == 3:  # after a replay that was checked in the quick way
                change(model, optimizer)
        return [*model.state_dict().values(), optimizer.state[model[6].bias]["momentum_buffer"]]

    assert_same_as_plain(program, cuda_device, python_calls=4)


def test_a_python_counter_makes_the_step_run_plainly_with_a_warning(cuda_device):
    class Decaying(optim.Optimizer):
        def step(self):
            for p in self.param_groups[0]["params"]:
                self.state[p]["count"] = self.state[p].get("count", 0) + 1
                p.data -= p.grad / self.state[p]["count"]

    def program(wrap):
        model = network(cuda_device)
        step = wrap(trainer(model, Decaying(model.parameters(), {})))
        return [step(*batch(seed, cuda_device)) for seed in range(6)]

    with pytest.warns(UserWarning, match="'count' in Decaying keeps changing"):
        assert_same_as_plain(program, cuda_device, python_calls=6)


def test_arguments_are_read_and_written_as_in_a_plain_call(cuda_device):
    def program(wrap):
        step = wrap(lambda total, parts, *, times: total.add_(minidl.stack(parts).sum(0) * times))
        total = minidl.zeros(2, device=cuda_device)
        for i in range(8):
            step(total, [minidl.rand(2, device=cuda_device) for _ in range(11)], times=1 + i % 2)
        return [total]

    assert_same_as_plain(program, cuda_device, python_calls=4)


def test_a_saved_random_state_repeats_the_replays(cuda_device):
    generator = minidl.Generator().manual_seed(1)
    draw = capture(lambda: minidl.randn(3, device=cuda_device, generator=generator))
    state = generator.get_state()
    first = [draw().tolist() for _ in range(4)]
    generator.set_state(state)
    assert [draw().tolist() for _ in range(4)] == first and first[2] != first[3]


def test_a_replay_spoils_a_graph_that_saved_the_old_weights(cuda_device):
    model, data = network(cuda_device), batch(0, cuda_device)
    step = capture(trainer(model, optim.SGD(model.parameters())))
    step(*data), step(*data)
    loss = model(data[0]).sum()
    step(*data)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


@pytest.mark.parametrize(
    "layer",
    [
        nn.Upsample(scale_factor=1.5),
        nn.Upsample(size=7, mode="bilinear"),
        lambda x: F.pad(F.pad(x, (2, 1), "reflect"), (0, 0, -1, 2), "circular"),
        lambda x: x.half() * minidl.tensor(2.0).sqrt() + minidl.tensor(1.0, device=x.device).add_(x.sum()),
    ],
)
def test_the_gradient_of_an_input_through_resizing_or_constants(layer, cuda_device):
    def saliency(x):
        x = x.detach().requires_grad_()
        layer(x).sin().sum().backward()
        return x.grad

    def program(wrap):
        step = wrap(saliency)
        return [step(batch(seed, cuda_device, size=1)[0]) for seed in range(4)]

    assert_same_as_plain(program, cuda_device, python_calls=2)
    np.testing.assert_allclose(program(capture)[3].cpu(), saliency(batch(3, "cpu", size=1)[0]), atol=0.05)


def test_a_tensor_from_a_closure_may_be_replaced(cuda_device):
    def program(wrap):
        step, results = wrap(lambda x: x * factor[0]), []
        for seed in range(8):
            if seed % 4 == 0:
                factor = minidl.full((2,), seed + 2.0, device=cuda_device)
            results.append(step(batch(seed, cuda_device)[0]))
        return results

    assert_same_as_plain(program, cuda_device, python_calls=4)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("afterwards", [None, lambda norm, x: norm(x * 2).mean(), lambda norm, x: norm.running_var + 1])
def test_running_statistics_are_up_to_date_wherever_they_are_read(afterwards, compiled, cuda_device):
    def program(wrap):
        norms = nn.Sequential(nn.BatchNorm2d(2), nn.BatchNorm2d(2, momentum=None)).to(cuda_device)

        def forward(x):
            y = norms(x)
            return afterwards(norms[0], x) if afterwards else y

        step = wrap(minidl.compile(forward, disable=not compiled))
        return [step(batch(seed, cuda_device)[0]) for seed in range(4)] + list(norms.buffers())

    assert_same_as_plain(program, cuda_device, python_calls=2)


def test_a_step_that_starts_to_read_statistics_in_its_second_call_is_refused(cuda_device):
    norm, (x, _), looks = nn.BatchNorm2d(2).to(cuda_device), batch(0, cuda_device), iter([False, True])
    step = capture(lambda x: (norm(x), next(looks) and norm.running_mean + 1))
    step(x)
    with pytest.raises(RuntimeError, match="same in every call"):
        step(x)


def test_a_bad_label_raises_at_the_next_read(cuda_device):
    model, (x, labels) = network(cuda_device), batch(0, cuda_device)
    step = capture(trainer(model, optim.SGD(model.parameters())))
    step(x, labels), step(x, labels), step(x, labels * 0 + 7)
    loss = step(x, labels)
    with pytest.raises(IndexError, match="label 7 is out of range"):
        loss.item()
    assert np.isfinite(step(x, labels).item())


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (lambda x, schedule: x.sum().item(), "reading a GPU tensor"),
        (lambda x, schedule: minidl.ones(1).to("cuda"), "copying to the GPU"),
        (lambda x, schedule: x * CPU_NUMBER.exp(), "copying to the GPU"),
        (lambda x, schedule: x * minidl.tensor(0.0).add_(CPU_NUMBER), "copying to the GPU"),
        (lambda x, schedule: minidl.randint(3, (2,)), "random draw on the CPU"),
        (lambda x, schedule: x[x > 0], "mask"),
        (lambda x, schedule: schedule.step(), "scheduler"),
    ],
)
def test_what_cannot_be_recorded_raises_and_changes_nothing(action, reason, cuda_device):
    model, data = network(cuda_device), batch(0, cuda_device)
    optimizer = optim.Adam(model.parameters())
    schedule, train = optim.lr_scheduler.StepLR(optimizer, 5), trainer(model, optimizer)
    step = capture(lambda x, labels: (train(x, labels), action(x, schedule)))
    step(*data)

    def snapshot():
        return [x.tolist() for x in (*model.state_dict().values(), *(p.grad for p in model.parameters()))]

    before = snapshot()
    with pytest.raises(RuntimeError, match=reason):
        step(*data)
    assert snapshot() == before and np.isfinite(train(*data).item())


SCALE = 1


@pytest.mark.parametrize("home", ["closure", "global", "namespace", "dict", "forward", "tensors"])
def test_a_number_that_the_step_names_is_followed(home, cuda_device, monkeypatch):
    class Scaling(nn.Module):
        def forward(self, x):
            return x * SCALE

    options, table, layer = types.SimpleNamespace(), {}, Scaling()
    tensors = [minidl.full((), float(i), device=cuda_device) for i in range(5)]
    steps = {
        "closure": lambda x: x * scale,
        "global": lambda x: x * SCALE,
        "namespace": lambda x: x * options.scale,
        "dict": lambda x: x * table["scale"],
        "forward": layer,
        "tensors": lambda x: x * tensor,
    }
    step, found, scales = capture(steps[home]), [], [1, 1, 1, 2, 2, 2, 3, 4]
    for scale in scales:
        options.scale, table["scale"], tensor = scale, scale, tensors[scale]
        monkeypatch.setitem(globals(), "SCALE", scale)
        found.append(step(minidl.ones(4, device=cuda_device)).sum().item())
    assert found == [4 * scale for scale in scales]
