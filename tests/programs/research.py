"""Programs in the style of research scripts. Each yields the tensors to compare."""

import copy


def resnet(nn):
    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
            self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
            self.relu, self.shortcut = nn.ReLU(inplace=True), nn.Sequential()
            if stride != 1:
                self.shortcut = nn.Sequential(
                    nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
                )

        def forward(self, x):
            out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
            out += self.shortcut(x)
            return self.relu(out)

    stem = [nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU()]
    return nn.Sequential(*stem, Block(4, 4, 1), Block(4, 8, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


def resnet_resumed_from_a_checkpoint(torch, nn, F, draw):
    def start():
        model = draw.seeded(resnet(nn))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4, nesterov=True)
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4)

    def train(model, optimizer, scheduler):
        for _ in range(2):
            loss = nn.CrossEntropyLoss(label_smoothing=0.1)(model(draw.randn(4, 3, 6, 6)), draw.labels(5, 4))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            yield loss

    parts = start()
    yield from train(*parts)
    torch.save({"epoch": 2, "states": [part.state_dict() for part in parts]}, "checkpoint.pt")
    parts = start()
    for part, state in zip(parts, torch.load("checkpoint.pt", map_location="cpu")["states"], strict=True):
        part.load_state_dict(state)
    yield from train(*parts)
    yield from parts[0].state_dict().values()
    yield parts[0].eval()(draw.randn(1, 3, 6, 6))


def gradient_penalty(torch, nn, F, draw):
    body = [nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 2)]
    critic = draw.seeded(nn.Sequential(*body, nn.LeakyReLU(0.2, inplace=True), nn.Flatten(), nn.Linear(16, 1)))
    optimizer = torch.optim.SGD(critic.parameters(), lr=1e-3)
    for _ in range(3):
        real, fake, alpha = draw.randn(4, 1, 6, 6), draw.randn(4, 1, 6, 6), draw.randn(4, 1, 1, 1).sigmoid()
        mixed = (alpha * real + (1 - alpha) * fake).requires_grad_(True)
        scores = critic(mixed)
        slopes = torch.autograd.grad(
            outputs=scores, inputs=mixed, grad_outputs=torch.ones_like(scores), create_graph=True, only_inputs=True
        )[0]
        penalty = ((slopes.view(slopes.size(0), -1).norm(2, dim=1) - 1) ** 2).mean()
        critic.zero_grad()
        (critic(fake).mean() - critic(real).mean() + 10 * penalty).backward()
        optimizer.step()
        yield from (penalty, *(p.grad for p in critic.parameters()), critic[1].running_var)


def adaptation_at_test_time(torch, nn, F, draw):
    model = draw.seeded(resnet(nn)).eval().requires_grad_(False)
    params = []
    for m in model.modules():
        if isinstance(m, nn.BatchNorm2d):
            m.train().requires_grad_(True)
            m.track_running_stats, m.running_mean, m.running_var = False, None, None
            params += [p for name, p in m.named_parameters() if name in ("weight", "bias")]
    optimizer = torch.optim.Adam(params, lr=1e-2)
    start = copy.deepcopy(model.state_dict()), copy.deepcopy(optimizer.state_dict())
    for step in range(4):
        if step == 2:
            model.load_state_dict(start[0], strict=True)
            optimizer.load_state_dict(start[1])
        logits = model(3 + 2 * draw.randn(4, 3, 6, 6))
        (-(logits.softmax(1) * logits.log_softmax(1)).sum(1)).mean(0).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield logits
    assert model[0].weight.grad is None


def mean_teacher(torch, nn, F, draw):
    student = draw.seeded(nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.SiLU(), nn.Linear(8, 3)))
    teacher = copy.deepcopy(student).eval()
    for p in teacher.parameters():
        p.detach_()
    optimizer = torch.optim.RMSprop(student.parameters(), lr=1e-2)
    for _ in range(4):
        x = draw.randn(8, 6)
        logits = student(x)
        loss = F.kl_div(F.log_softmax(logits / 2, dim=1), F.softmax(teacher(x) / 2, dim=1), reduction="batchmean")
        optimizer.zero_grad()
        (loss + F.cross_entropy(logits, draw.labels(3, 8))).backward()
        optimizer.step()
        for ema, p in zip(teacher.parameters(), student.parameters(), strict=True):
            ema.data.mul_(0.9).add_(p.data, alpha=0.1)
        for ema, buffer in zip(teacher.buffers(), student.buffers(), strict=True):
            ema.lerp_(buffer, 0.1) if ema.is_floating_point() else ema.copy_(buffer)
        yield loss
    yield from teacher.state_dict().values()


def custom_functions(torch, nn, F, draw):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, alpha):
            ctx.alpha = alpha
            return x.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            return grad.neg() * ctx.alpha, None

    class Standardize(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            inverse = torch.rsqrt(x.var(0, unbiased=False) + 1e-5)
            unit = (x - x.mean(0)) * inverse
            ctx.save_for_backward(unit, inverse, gain)
            return unit * gain

        @staticmethod
        def backward(ctx, grad):
            unit, inverse, gain = ctx.saved_tensors
            g = grad * gain
            dx = inverse * (g - g.mean(0) - unit * (g * unit).mean(0)) if ctx.needs_input_grad[0] else None
            return dx, (grad * unit).sum(0)

    w, gain = draw.randn(4, 3).requires_grad_(), nn.Parameter(torch.ones(3))
    for _ in range(3):
        logits = Standardize.apply(Reverse.apply(draw.randn(6, 4) @ w, 0.5), gain)
        F.binary_cross_entropy_with_logits(logits, draw.labels(2, 6, 3).to(logits.dtype)).backward()
        with torch.no_grad():
            for p in (w, gain):
                p -= 0.1 * p.grad
                p.grad.zero_()
        yield from (w, gain)


def meta_gradient_and_curvature(torch, nn, F, draw):
    model = draw.seeded(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)))
    x, y = draw.randn(6, 3), draw.randn(6, 1)

    def loss_of(w1, b1, w2, b2):
        return nn.MSELoss()(F.linear(F.layer_norm(F.linear(x, w1, b1), [5]).tanh(), w2, b2), y)

    fast = list(model.parameters())
    for _ in range(2):
        slopes = torch.autograd.grad(loss_of(*fast), fast, create_graph=True)
        fast = [p - 0.05 * g for p, g in zip(fast, slopes, strict=True)]
    loss_of(*fast).backward()
    yield from (p.grad for p in model.parameters())

    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector + 0.1 * draw.randn(len(vector)), model.parameters())
    weights = tuple(model.parameters())
    yield from torch.autograd.functional.hvp(loss_of, weights, tuple(draw.randn(*p.shape) for p in weights))[1]
    yield from torch.autograd.functional.hessian(loss_of, weights)[0]
    yield torch.autograd.functional.jacobian(model, x)


def wide_block_with_its_own_norm(torch, nn, F, draw):
    """Its activations are large enough for the threaded elementwise kernels."""

    class StandardizedConv2d(nn.Conv2d):
        def forward(self, x):
            var, mean = torch.var_mean(self.weight, dim=[1, 2, 3], keepdim=True, unbiased=False)
            weight = (self.weight - mean) / torch.sqrt(var + 1e-5)
            return F.conv2d(x, weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    conv, norm = draw.seeded(StandardizedConv2d(3, 16, 3, padding=1)), nn.BatchNorm2d(16)
    x, kept = draw.randn(16, 3, 32, 32).requires_grad_(), []
    for _ in range(2):
        features = conv(x)
        features.retain_grad()
        groups = features.view(16, 4, -1)
        out = ((groups - groups.mean(-1, keepdim=True)) / groups.std(-1, keepdim=True)).view_as(features)
        out = out.clone()
        out += norm(features) * out.mean((2, 3), keepdim=True).sigmoid()
        out[:, :8] *= 0.5
        out.register_hook(lambda grad: grad / 2)
        (F.relu(out, inplace=True).square().sum() / 100).backward()
        kept += [features, features.grad, out]  # a later step must not reuse their memory
    yield from (*kept, x.grad, conv.weight.grad, norm.weight.grad, norm.running_var)


PROGRAMS = [
    wide_block_with_its_own_norm,
    resnet_resumed_from_a_checkpoint,
    gradient_penalty,
    adaptation_at_test_time,
    mean_teacher,
    custom_functions,
    meta_gradient_and_curvature,
]
