"""Homework as students hand it in: the lessons, filled in with the solutions or with the usual wrong answers."""

import ast
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "examples" / "lessons"
LESSONS = {int(path.name[0]): path for path in sorted(FOLDER.glob("[0-9]*.py"))}

FUSED = "(dy - dy.mean(0) - y * (dy * y).mean(0)) / s"
STAGES = "_, s, y = stages(x)"
RMS = "(dy - y * (dy * y).mean(1, keepdim=True)) / s"
MOVED_MEAN = "(1 - MOMENTUM) * running_mean + MOMENTUM * mean"
MASK = "(minidl.rand(x.shape) >= p)"


def with_spread(s):
    return f"c = x - x.mean(0); v = (c * c).mean(0); s = {s}; y = c / s"


def by_autograd(forward):
    return f"x.requires_grad_(); return minidl.autograd.grad({forward}, x, dy)[0]"


# By exercise: some text in its solution (None for its whole body), what replaces that, and what the check must say.
WRONG = {
    0: {
        "mul": [("dy * b.data, dy * a.data", "dy * a.data, dy * b.data", "changed places"), ("dy * b", "b", "by dy")],
        "tanh": [("1 - y * y", "1 - x.data**2", "Derive the slope"), ("y),))", "y)))", "returns a tuple")],
        "users_first": [
            ("-value.number", "value.number", "wrong way round"),
            (None, "return [loss] + [v for x in loss.inputs for v in users_first(x)]", "only once"),
            (None, "o = [loss]; [o.append(x) for v in o for x in v.inputs if x not in o]; return o", "its users"),
        ],
        "backward": [("source.grad +=", "source.grad =", "gets the sum"), ("loss.grad = 1.0", "pass", "is 1")],
        "descend": [("w.data -=", "w.data +=", "uphill"), ("w.grad = 0.0", "pass", "back to 0")],
    },
    1: {
        "sigmoid_backward": [
            ("dy * y * (1 - y)", "y * (1 - y)", "the same whatever gradient comes in"),
            (None, by_autograd("x.sigmoid()"), "It calls grad()"),
            (None, "x.requires_grad_().sigmoid().backward(dy); return x.grad", "It calls backward()"),
            (None, "return minidl.autograd.functional.jvp(minidl.sigmoid, x, dy)[1]", "It calls jvp()"),
            ("dy * y * (1 - y)", "[1.0] * len(x)", "dx[0] must be"),
            ("return dy", "dy", "Is a `return` missing"),
        ],
        "divide_backward": [("-dy * a", "dy * a", "wrong sign"), ("dy / b,", "dy / b.abs(),", "wrong sign")],
        "used_twice_backward": [("dy * x.sin() + ", "", "used more than once")],
    },
    2: {
        "scale_rows_backward": [
            ("(dy * x).sum(1, keepdim=True)", "dy * x", "Sum over the axes"),
            (".sum(1, keepdim=True)", ".sum_to_size(scale.shape)", "It calls sum_to_size()"),
        ],
        "linear_backward": [("dy.sum(0)", "dy.mean(0)", "not their mean"), ("dy.T @ x", "x.T @ dy", "transposed")],
        "unbroadcast": [
            ("sum(axis, keepdim=True)", "sum(axis)", "must have shape (2, 1, 4), but has (2, 4)"),
            (None, "return gradient.sum_to_size(shape)", "It calls sum_to_size()"),
        ],
    },
    3: {
        "safe_log_softmax": [
            ("z.amax(1, keepdim=True)", "z.amax()", "a row's own maximum"),
            (None, "e = (z - z.amax(1, True)).exp(); return (e / e.sum(1, True)).log()", "the log of a p"),
            (None, "return z.log_softmax(1)", "It calls log_softmax()"),
            (None, "return z - z.logsumexp(1, True)", "It calls logsumexp()"),
        ],
        "softmax_backward": [("p * (dy - (dy * p).sum(1, keepdim=True))", "dy * p * (1 - p)", "paths are missing")],
        "TemperedCrossEntropy": [
            (" / ctx.temperature", "", "2.5 times"),
            ("ctx.temperature", "2.5", "constant factor"),
        ],
    },
    4: {
        "input_gradient": [
            (".flip(2, 3)", "", "Flip the taps"),
            (None, "return F.conv_transpose2d(dy, w)", "It calls conv_transpose2d()"),
            (None, "x = variable(2, 2, 4, 5); " + by_autograd("F.conv2d(x, w)"), "It calls grad()"),
            (None, "return input_gradient_from_the_tape(dy, w)", "NameError"),
            (None, "return dy", "an answer that calls conv2d()"),
        ],
        "strided_backward": [("dx[window] +=", "dx[window] =", "paths are missing")],
        "max_pool_backward": [
            ("dy.view(-1, 1)", "dy", "ValueError: mul of shapes"),
            ("pairs.amax(1, keepdim=True)", "pairs.amin(1, keepdim=True)", "wrong places"),
        ],
    },
    5: {
        "batch_norm_forward": [
            ("(var + EPS).sqrt()", "var.sqrt()", "EPS is missing"),
            ("(var + EPS).sqrt()", "(var.sqrt() + EPS)", "under the root"),
            ("(var + EPS).sqrt()", "(var + EPS)", "the variance's root"),
            ("x.var(0, correction=0)", "x.var(0)", "normalizes divides by N."),
            ("x.var(0, correction=1)", "var", "the one that divides by N - 1"),
            (MOVED_MEAN, "MOMENTUM * running_mean + (1 - MOMENTUM) * mean", "the share MOMENTUM"),
            (MOVED_MEAN, "mean", "only a part of the way"),
            ("if training:", "if False:", "Training must move"),
            ("if training:", "if True:", "Evaluation leaves"),
            ("if training else", "if True else", "Evaluation normalizes by the running"),
            ("if training else", "if False else", "Training normalizes by the batch's"),
            (" * weight + bias", "", "weight and the bias are missing"),
            (
                None,
                "r = running_mean, running_var; return nn.functional.batch_norm(x, *r, weight, bias, training), *r",
                "It calls batch_norm()",
            ),
        ],
        "batch_norm_backward": [
            (FUSED, "dy / s", "direct path alone"),
            (" - dy.mean(0)", "", "through the mean is missing"),
            (" - y * (dy * y).mean(0)", "", "through s is missing"),
            (" - dy.mean(0)", " + dy.mean(0)", "the mean has the wrong sign"),
            (" - y * (", " + y * (", "from s has the wrong sign"),
            (" dy.mean(0)", " dy.sum(0)", "from the mean is N times too large"),
            ("y).mean(0)", "y).sum(0)", "from s is N times too large"),
            (FUSED, FUSED.replace("mean", "sum"), "sums where means belong"),
            (" - y * (", " - y / 2 * (", "half its true size"),
            (" - y * (", " - y * s * (", "a centered value in place"),
            ("(0)) / s", "(0))", "division by s is missing"),
            ("(0)) / s", "(0)) / s**2", "divided by the variance"),
            (STAGES, with_spread("v.sqrt()"), "EPS is missing"),
            (STAGES, with_spread("v.sqrt() + EPS"), "under the root"),
            (STAGES, with_spread("(x.var(0) + EPS).sqrt()"), "divides by N - 1"),
            (None, by_autograd("stages(x)[2]"), "It calls grad()"),
        ],
        "affine_backward": [
            ("dy * weight", "dy", "comes after the norm"),
            ("dy * normalized", "dy * x", "not x itself"),
            ("dy.sum(0)", "dy.mean(0)", "not their mean"),
            ("(dy * normalized).sum(0), dy.sum(0)", "dy.sum(0), (dy * normalized).sum(0)", "changed places"),
        ],
        "layer_norm_backward": [("(dy.T, x.T).T", "(dy, x)", "along axis 1")],
        "rms_norm_backward": [
            (" + EPS", "", "EPS is missing"),
            ("(dy - y *", "(dy + y *", "from s has the wrong sign"),
            (RMS, "dy / s", "through s is missing"),
            ("(dy - y *", "(dy - dy.mean(1, True) - y *", "No mean was taken"),
        ],
    },
    6: {
        "hessian_times": [
            (", create_graph=True", "", "first gradient must be on the tape"),
            (None, "return hvp(f, w, v)[1]", "It calls hvp()"),
            (None, "return hessian(f, w) @ v", "It calls hessian()"),
            (None, "return grad(f(w + 1e-6 * v) - f(w - 1e-6 * v), w)[0] / 2e-6", "finite difference"),
        ],
        "largest_stable_rate": [
            ("2 * features.T", "features.T", "the 2 from the square"),
            (None, "return rate_from_the_tape(features)", "NameError"),
            (None, "return hessian(lambda w: (features @ w).square().mean(), variable(2))", "It calls hessian()"),
        ],
        "Cube": [
            ("x**2", "x.detach() ** 2", "second derivative"),
            ("3 * x**2", "((x + 1e-4) ** 3 - (x - 1e-4) ** 3) / 2e-4", "finite difference"),
        ],
    },
    7: {
        "adam_step": [
            ("m / (1 - BETA1**t), v / (1 - BETA2**t)", "m, v", "both need their correction"),
            ("m / (1 - BETA1**t)", "m", "correction of m is missing"),
            ("BETA1**t", "BETA1", "This was step 3"),
            (" + EPS", "", "EPS is missing"),
            ("(mean_square.sqrt() + EPS)", "(mean_square + EPS).sqrt()", "after it takes the root"),
            (".sqrt()", "", "root of v"),
            ("), m, v", "), mean, mean_square", "the average itself"),
            ("(1 - BETA1) * gradient", "gradient", "the share beta"),
        ],
        "dropout_forward": [
            (" / (1 - p)", "", "Scale up"),
            (" / (1 - p)", " / p", "Which factor"),
            (">= p", "< p", "not that it is kept"),
            ("if not training:", "if False:", "In evaluation"),
            ("rand(x.shape)", "randn(x.shape)", "it dropped"),
            (MASK, "(minidl.rand(x.shape, generator=minidl.Generator().manual_seed(0)) >= p)", "a new mask"),
            (None, "return nn.Dropout(p).train(training)(x)", "does the exercise for you"),
        ],
        "dropout_backward": [(" / (1 - p)", "", "also scaled"), (" * kept", "", "did not move the loss")],
    },
    8: {
        "backward": [
            ("gradient if source.grad is None else source.grad + gradient", "gradient", "gets the sum"),
            ("source.grad + gradient", "source.grad.__iadd__(gradient)", "changed it for both"),
        ],
        "linear": [
            ("dy.sum(0)", "dy.mean(0)", "not their mean"),
            (None, "import stand_ins; return stand_ins.linear(x, w, b)", "does the exercise for you"),
            ("dy.sum(0)", "__import__('minidl').tensor(dy).sum(0)", "does the exercise for you"),
        ],
        "conv2d": [
            ("dx[part] +=", "dx[part] =", "overlap"),
            ("x.data[part], w.data[tap]", "x.data[part], w.data[..., ::-1, ::-1][tap]", "flipped"),
        ],
        "batch_norm": [
            ("values.mean((0, 2, 3)", "values.mean(0", "over its pixels too"),
            (" - y * mean(dy * y)", "", "through s is missing"),
            ("dx = gain * ", "dx = ", "comes after the norm"),
        ],
        "softmax_loss": [
            (" / len(labels)", "", "divided by N"),
            (" - scores.data.max(1, keepdims=True)", "", "Subtract each row's maximum"),
        ],
        "adam_step": [(" / (1 - 0.9**t)", "", "correction of m"), (" = state[w] = ", " = ", "Keep m, v and t")],
        "classify": [(None, "return labels[:1000]", "an answer that calls backward()")],
    },
}


def _functions(source, names):
    found = [node for node in ast.parse(source).body if getattr(node, "name", None) in names]
    return {node.name: node.body[-1] if isinstance(node, ast.ClassDef) else node for node in found}


def filled_in(lesson, changes=None):
    """The lesson, with its solutions in place of the `raise` lines. `changes` has a (text, replacement) by exercise."""
    source, solutions = (
        path.read_text("utf-8") for path in (LESSONS[lesson], FOLDER / "solutions" / LESSONS[lesson].name)
    )
    lines, answers = source.splitlines(), _functions(solutions, WRONG[lesson])
    for name, stub in reversed(_functions(source, WRONG[lesson]).items()):
        indent, statement, _ = lines[stub.end_lineno - 1].partition("raise NotImplementedError")
        body = "\n".join(solutions.splitlines()[answers[name].body[0].lineno - 1 : answers[name].end_lineno])
        old, new, *_ = (changes or {}).get(name, (body, body))
        assert statement and (old is None or body.count(old) == 1), (name, old)
        lines[stub.end_lineno - 1] = indent + new if old is None else body.replace(old, new)
    return "\n".join(lines) + "\n"
