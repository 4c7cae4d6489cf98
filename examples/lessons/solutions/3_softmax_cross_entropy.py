"""Solutions to lesson 3. Each replaces the function of its name in the lesson."""

from minidl.autograd import Function


def safe_log_softmax(z):
    shifted = z - z.amax(1, keepdim=True)
    return shifted - shifted.exp().sum(1, keepdim=True).log()


def softmax_backward(dy, z):
    p = z.softmax(1)
    return p * (dy - (dy * p).sum(1, keepdim=True))


class TemperedCrossEntropy(Function):
    @staticmethod
    def forward(ctx, z, targets, temperature):
        log_p = (z / temperature).log_softmax(1)
        ctx.save_for_backward(log_p.exp(), targets)
        ctx.temperature = temperature
        return -(targets * log_p).sum() / len(z)

    @staticmethod
    def backward(ctx, dy):
        p, targets = ctx.saved_tensors
        return dy * (p - targets) / len(p) / ctx.temperature, None, None
