"""Programs in the style of course notebooks. Each yields the tensors to compare."""

import math


def mlp_with_hand_written_batch_norm(torch, nn, F, draw):
    X, Y = draw.labels(11, 40, 3), draw.labels(11, 40)
    C, W1, W2, b2 = draw.randn(11, 4), draw.randn(12, 16) * 0.3, draw.randn(16, 11) * 0.1, torch.zeros(11)
    gain, bias = torch.ones((1, 16)), torch.zeros((1, 16))
    running_mean, running_std = torch.zeros((1, 16)), torch.ones((1, 16))
    parameters = [C, W1, W2, b2, gain, bias]
    for p in parameters:
        p.requires_grad = True
    for _ in range(5):
        ix = draw.labels(40, 8)
        emb = C[X[ix]]
        pre = emb.view(emb.shape[0], -1) @ W1
        mean, std = pre.mean(0, keepdim=True), pre.std(0, keepdim=True)
        with torch.no_grad():
            running_mean = 0.9 * running_mean + 0.1 * mean
            running_std = 0.9 * running_std + 0.1 * std
        logits = torch.tanh(gain * (pre - mean) / std + bias) @ W2 + b2
        loss = F.cross_entropy(logits, Y[ix])
        for p in parameters:
            p.grad = None
        for t in (emb, logits):
            t.retain_grad()
        loss.backward()

        dlogits = F.softmax(logits, 1).clone()
        dlogits[range(8), Y[ix]] -= 1
        dlogits /= 8
        dC = torch.zeros_like(C)
        for k in range(8):
            for j in range(3):
                dC[X[ix][k, j]] += emb.grad[k, j] + 0 * dlogits[k, 0]
        assert torch.allclose(dlogits, logits.grad, atol=1e-6) and torch.allclose(dC, C.grad, atol=1e-6)
        for p in parameters:
            p.data += -0.1 * p.grad
        yield from (loss, dC, running_mean, running_std, (W1.grad.std() / W1.data.std()).log10())


def mnist_script(torch, nn, F, draw):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.conv2 = nn.Conv2d(1, 4, 3, 1), nn.Conv2d(4, 6, 3, padding="same")
            self.dropout, self.fc = nn.Dropout(0.0), nn.Linear(54, 5)

        def forward(self, x):
            x = F.max_pool2d(F.relu(self.conv2(F.relu(self.conv1(x)))), 2)
            return F.log_softmax(self.fc(self.dropout(torch.flatten(x, 1))), dim=1)

    device = torch.device("cpu")
    data = torch.utils.data.TensorDataset(draw.randn(14, 1, 8, 8), draw.labels(5, 14))
    loader = torch.utils.data.DataLoader(data, batch_size=4)
    model = draw.seeded(Net()).to(device)
    optimizer = torch.optim.Adadelta(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)
    for _ in range(2):
        for images, target in loader:
            optimizer.zero_grad()
            F.nll_loss(model(images.to(device, non_blocking=True)), target).backward()
            optimizer.step()
        scheduler.step()
        with torch.no_grad():
            for images, target in loader:
                output = model(images)
                pred = output.argmax(dim=1, keepdim=True)
                top = output.topk(2, 1, True, True).indices.t()
                yield from (output, pred.eq(target.view_as(pred)).sum(), top.eq(target.view(1, -1).expand_as(top)))


def tiny_transformer(torch, nn, F, draw):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.ln1, self.ln2, self.qkv = nn.LayerNorm(8), nn.LayerNorm(8), nn.Linear(8, 24, bias=False)
            self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
            self.register_buffer("mask", torch.tril(torch.ones(5, 5)), persistent=False)

        def forward(self, x):
            B, T, C = x.size()
            q, k, v = (t.view(B, T, 2, 4).transpose(1, 2) for t in self.qkv(self.ln1(x)).split(C, dim=2))
            att = (q @ k.transpose(-2, -1) / math.sqrt(4)).masked_fill(self.mask[:T, :T] == 0, float("-inf"))
            x = x + (att.softmax(-1) @ v).transpose(1, 2).contiguous().view(B, T, C)
            return x + self.mlp(self.ln2(x))

    model = nn.ModuleDict({"wte": nn.Embedding(7, 8), "h": nn.ModuleList([Block(), Block()]), "head": nn.Linear(8, 7)})
    model.head.weight = model["wte"].weight
    draw.seeded(model)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 3))
    for _ in range(4):
        tokens = draw.labels(7, 3, 5)
        x = model.wte(tokens[:, :-1])
        for block in model.h:
            x = block(x)
        loss = F.cross_entropy(model.head(x).view(-1, 7), tokens[:, 1:].reshape(-1))
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        yield from (loss, nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        scheduler.step()


def small_unet(torch, nn, F, draw):
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.ReLU(inplace=True))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.middle, self.merge = block(1, 4), block(4, 8), block(16, 4)
            self.up, self.head = nn.ConvTranspose2d(8, 4, 2, stride=2), nn.Conv2d(4, 3, 1)

        def forward(self, x):
            skip = self.down(x)
            low = self.middle(F.max_pool2d(skip, 2))
            up = self.up(low)
            up = F.pad(up, [0, skip.size(3) - up.size(3), 0, skip.size(2) - up.size(2)])
            smooth = F.interpolate(low, size=skip.shape[2:], mode="bilinear", align_corners=False)
            return self.head(self.merge(torch.cat([skip, up, smooth], dim=1)))

    model = draw.seeded(UNet())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 0.5]))
    for _ in range(3):
        logits, masks = model(draw.randn(2, 1, 7, 9)), draw.labels(3, 2, 7, 9)
        truth, probs = F.one_hot(masks, 3).permute(0, 3, 1, 2).type_as(logits), logits.softmax(1)
        loss = criterion(logits, masks) + 1 - 2 * (truth * probs).sum() / (truth + probs).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss
    yield from model.parameters()


def saliency_with_hooks(torch, nn, F, draw):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
    for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()):
        model.append(layer)
    draw.seeded(model.append(nn.Linear(8, 4)))
    seen = []

    def keep(module, inputs, output):
        output.retain_grad()
        output.register_hook(lambda grad: grad * 2)
        seen.append(output)

    def guided(module, grad_input, grad_output):
        seen.append(grad_output[0].detach())
        return (grad_input[0].clamp(min=0),)

    handles = [model[1].register_forward_hook(keep), model[6].register_full_backward_hook(guided)]
    image = draw.randn(2, 3, 6, 6).requires_grad_()
    for mode in (True, False):
        model.train(mode)(image).max(dim=1).values.sum().backward()
        activation, gradient = seen[-2:]
        yield from (image.grad, gradient, F.relu((activation.grad.mean((2, 3), keepdim=True) * activation).sum(1)))
    for handle in handles:
        handle.remove()
    yield torch.autograd.grad(model(image)[:, 0].sum(), image)[0]
    assert len(seen) == 4


PROGRAMS = [mlp_with_hand_written_batch_norm, mnist_script, tiny_transformer, small_unet, saliency_with_hooks]
