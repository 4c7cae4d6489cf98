"""A tensor's values as text. All get the same digits, so that columns line up and 0.99999 does not look like 1."""

import math
from typing import Any

import numpy as np

_DEFAULTS = {"precision": 4, "threshold": 1000, "edgeitems": 3, "linewidth": 80, "sci_mode": None}
_PROFILES: dict[str, Any] = {"default": {}, "short": {"precision": 2, "edgeitems": 2}, "full": {"threshold": math.inf}}
_options: dict[str, Any] = dict(_DEFAULTS)


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors print. One with over `threshold` values shows `edgeitems` at each end of each axis."""
    if profile is not None:
        if profile not in _PROFILES:
            raise ValueError(f"profile must be one of {', '.join(_PROFILES)}, not {profile!r}")
        _options.update(_DEFAULTS | _PROFILES[profile])
    given = {"precision": precision, "threshold": threshold, "edgeitems": edgeitems, "linewidth": linewidth}
    _options.update({name: value for name, value in given.items() if value is not None}, sci_mode=sci_mode)


def as_text(array: np.ndarray) -> str:
    layout = {name: _options[name] for name in ("threshold", "edgeitems")} | {"max_line_width": _options["linewidth"]}
    shown: list[Any] = []

    def written(write: Any) -> str:
        return np.array2string(array, separator=", ", prefix="tensor(", formatter={"all": write}, **layout)

    def note(value: Any) -> str:
        shown.append(value.item())
        return "0"

    written(note)  # only the values that are shown decide the digits
    form = _form_for(shown) if array.dtype.kind == "f" else ""
    width = max((len(format(value, form)) for value in shown), default=0)
    return written(lambda value: format(value.item(), form).rjust(width))


def _form_for(values: list[float]) -> str:
    sizes = [abs(value) for value in values if value and math.isfinite(value)] or [1.0]
    is_wide = max(sizes) > min(1e8, 1000 * min(sizes)) or min(sizes) < 1e-4
    if is_wide if _options["sci_mode"] is None else _options["sci_mode"]:
        return f".{_options['precision']}e"
    return "#.0f" if all(size.is_integer() for size in sizes) else f".{_options['precision']}f"
