"""The batches on which a model is recorded. Code that tests the batch size shows only on both sides of its limit."""

import numpy as np

from minidl.backend.device import CPU, move
from minidl.layers import Module
from minidl.onnx.graph import Graph
from minidl.onnx.recorder import Refusal, record
from minidl.tensor import Tensor
from minidl.tensor.core import wrap
from minidl.tensor.modes import no_grad

_SMALL, _LARGE = (3, 4, 7), (33, 129, 513, 2049)
_MOST_BYTES = 2**26  # after a recording that held more, no larger one is made


def recordings(model: Module, example: Tensor) -> dict[int, Graph]:
    """The model's graph for each of several batch sizes. The first two are 3 and 4."""
    graphs = {size: record(model, _batch_like(example, size)) for size in _SMALL}
    for size in sorted({1, len(example), *_LARGE} - graphs.keys()):
        if size not in (1, len(example)) and graphs[max(graphs)].recorded_bytes > _MOST_BYTES:
            continue
        try:
            if size > 1 or _depends_on_the_other_samples(model, _batch_like(example, 3)):
                graphs[size] = record(model, _batch_like(example, size))
        except Refusal:
            raise
        except Exception:  # the model takes no such batch, so there is no answer for the file to match
            continue
    return graphs


@no_grad()
def _depends_on_the_other_samples(model: Module, batch: Tensor) -> bool:
    """If not, a batch of one needs no recording. It may reach its answer by other ops, as after squeeze()."""
    alone, together = (model(x.clone()).cpu().numpy().ravel() for x in (batch[:1], batch))
    return 3 * alone.size != together.size or not np.allclose(alone, together[: alone.size], rtol=1e-4, atol=1e-5)


def _batch_like(example: Tensor, size: int) -> Tensor:
    """Each batch has other values, so that one which reaches the output by way of NumPy cannot pass for a constant."""
    rng, values = np.random.default_rng(size), move(example._read(), CPU)
    batch = rng.choice(values, size)
    if batch.dtype.kind == "f":
        batch = rng.normal(batch, values.std(dtype=float) or 1).astype(batch.dtype)
    else:  # such as tokens, of which only those in the example are known to be valid
        batch = rng.choice(values.ravel(), batch.shape)
    return wrap(move(batch, example.device))
