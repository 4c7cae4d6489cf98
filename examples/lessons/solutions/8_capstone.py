"""Solutions to the capstone. Each replaces the function of its name in the lesson."""

# ruff: noqa: F821 (the lesson defines Array, np, EPS, network and new_weights)


def backward(loss):
    found, frontier = set(), [loss]
    while frontier:
        if (array := frontier.pop()) not in found:
            found.add(array)
            frontier += array.inputs
    loss.grad = np.ones_like(loss.data)
    for array in sorted(found, key=lambda array: -array.number):
        if array.rule:
            for source, gradient in zip(array.inputs, array.rule(array.grad), strict=True):
                source.grad = gradient if source.grad is None else source.grad + gradient


def linear(x, w, b):
    return Array(x.data @ w.data.T + b.data, (x, w, b), lambda dy: (dy @ w.data, dy.T @ x.data, dy.sum(0)))


def conv2d(x, w):
    rows, columns = (x.data.shape[axis] - w.data.shape[axis] + 1 for axis in (2, 3))
    taps = {(..., i, j): np.s_[..., i : i + rows, j : j + columns] for i, j in np.ndindex(w.data.shape[2:])}
    y = sum(np.einsum("ncrs,kc->nkrs", x.data[part], w.data[tap], optimize=True) for tap, part in taps.items())

    def rule(dy):
        dx, dw = np.zeros_like(x.data), np.zeros_like(w.data)
        for tap, part in taps.items():
            dx[part] += np.einsum("nkrs,kc->ncrs", dy, w.data[tap], optimize=True)
            dw[tap] = np.einsum("nkrs,ncrs->kc", dy, x.data[part], optimize=True)
        return dx, dw

    return Array(y, (x, w), rule)


def batch_norm(x, weight, bias):
    def mean(values):
        return values.mean((0, 2, 3), keepdims=True)

    centered, gain = x.data - mean(x.data), weight.data[:, None, None]
    s = np.sqrt(mean(centered**2) + EPS)
    y = centered / s

    def rule(dy):
        dx = gain * (dy - mean(dy) - y * mean(dy * y)) / s
        return dx, (dy * y).sum((0, 2, 3)), dy.sum((0, 2, 3))

    return Array(y * gain + bias.data[:, None, None], (x, weight, bias), rule)


def softmax_loss(scores, labels):
    shifted = scores.data - scores.data.max(1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    is_label = labels[:, None] == np.arange(log_p.shape[1])
    return Array(-log_p[is_label].mean(), (scores,), lambda dy: (dy * (np.exp(log_p) - is_label) / len(labels),))


def adam_step(weights, state, rate):
    t = state["t"] = state.get("t", 0) + 1
    for w in weights:
        m, v = state.get(w, (0, 0))
        m, v = state[w] = 0.9 * m + 0.1 * w.grad, 0.999 * v + 0.001 * w.grad**2
        w.data = w.data - rate * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        w.grad = None


def classify(images, labels, test_images):
    rng = np.random.default_rng(0)
    weights, state = new_weights(rng), {}
    for rate in (0.01, 0.01, 0.01, 0.005, 0.002):
        for batch in rng.permutation(len(images)).reshape(-1, 50):
            backward(softmax_loss(network(weights, images[batch]), labels[batch]))
            adam_step(weights, state, rate)
    return network(weights, test_images).data.argmax(1)
