"""Checks on the values in an array, which on a GPU cannot always be read at once."""

import numpy as np

from minidl.backend.device import CPU, Array, array_module, device_of, unread_checks
from minidl.backend.replay import current_graph


def refuse_where(bad: Array, values: Array, error: type[Exception], message: str) -> None:
    """Raise `error` if any of `bad` is true. "{value}" in `message` becomes an offender in `values`.

    Inside a captured step the verdict stays on the GPU, and the next read of any GPU tensor raises.
    """
    graph = current_graph()
    if not graph or device_of(bad) == CPU:
        if bad.any():
            raise error(message.replace("{value}", str(values[bad].ravel()[0].item())))
        return
    if not bad.size:
        return

    xp, dtype = array_module(bad), values.dtype
    offenders = graph.lasting(bad.shape, -np.inf, np.float64)  # those since the last read
    if dtype.kind == "f":
        values = xp.maximum(values, np.finfo(dtype).min)  # -inf stands for "none"
    xp.copyto(offenders, values, where=bad)

    def check() -> Exception | None:
        if (value := offenders.max().item()) == -np.inf:
            return None
        offenders.fill(-np.inf)
        found = message.replace("{value}", str(value if dtype.kind == "f" else int(value)))
        return error(f"{found} (found in an earlier call of a captured step, which ran to its end)")

    graph.after_launch.append(lambda: unread_checks.setdefault(check))
