"""Adding to an error's message which layer of the model raised it."""

import traceback
from typing import Any

from minidl.tensor import Tensor

_OPENING = "\nRaised in "


def name_the_layer(error: Exception, model: Any) -> None:
    """Each layer that the error passes calls this, so the outermost has the last word and gives the full name.

    It changes the message, and adds no note, since notebooks and `str(error)` may leave notes out.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_ours = frames[-1].f_globals.get("__name__", "").startswith("minidl.")  # users' own errors stay as they are
    if not is_ours or len(error.args) != 1 or not isinstance(error.args[0], str):
        return
    innermost = [frame.f_locals for frame in frames if frame.f_code is frames[0].f_code][-1]
    layer, inputs = innermost["self"], innermost["args"]
    where = type(layer).__name__
    if name := next((name for name, module in model.named_modules() if module is layer), ""):
        where = f"layer {name} of {type(model).__name__}, a {where}"
    elif layer is not model:  # the model calls it without holding it
        return
    shapes = " and ".join(str(x.shape) for x in inputs if isinstance(x, Tensor))
    given = f", on input of shape {shapes}" if shapes else ""
    error.args = (f"{error.args[0].partition(_OPENING)[0]}{_OPENING}{where}{given}.",)
