"""Solutions to lesson 3. Each replaces the function of its name in the lesson."""


def safe_log_softmax(z):
    shifted = z - z.amax(1, keepdim=True)
    return shifted - shifted.exp().sum(1, keepdim=True).log()


def softmax_backward(dy, z):
    p = z.softmax(1)
    return p * (dy - (dy * p).sum(1, keepdim=True))


class TemperedCrossEntropy:
    @staticmethod
    def backward(ctx, dy):
        p, targets = ctx.saved_tensors
        return dy * (p - targets) / len(p) / ctx.temperature, None, None
