"""`check_norm`: every check of a norm, on each kind of input that it takes."""

import shutil
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np

from minidl.lab.borrowing import kept_random_state
from minidl.lab.checks import compiled, derivatives, inputs, properties, state
from minidl.lab.checks.specimen import MODES, Finding, Result, Specimen, describe, output, train_on
from minidl.layers.norm.foreign import TRIES
from minidl.layers.norm.registry import NormChoice
from minidl.support.specs import as_name
from minidl.tensor.modes import enable_grad

_SHAPES = (32, 64, 4, 4), (32, 64)  # as after a convolution, and after a linear layer
_TOKENS = 4, 8, 64
_MAX_VALUES = 2**23


def _in_both_modes(name: str, check: Callable[[Specimen, bool], Result]) -> dict[str, Callable[[Specimen], Result]]:
    return {f"{name}, {mode}": partial(check, training=training) for mode, training in MODES.items()}  # type: ignore[call-arg]


_CHECKS: dict[str, Callable[[Specimen], Result]] = {
    "ordinary input": inputs.ordinary,
    "parameters": state.parameters_are_registered,
    **_in_both_modes("first derivative", derivatives.first_derivative),
    **_in_both_modes("second derivative", derivatives.second_derivative),
    **_in_both_modes("compiled", compiled.agreement),
    "constant input": inputs.constant,
    "large mean": inputs.large_mean,
    "checkpoint": state.checkpoint,
    "graph": state.graph_is_released,
    "state in eval": state.eval_keeps_state,
    "shift": properties.shift_invariance,
    "scale": properties.scale_invariance,
    **_in_both_modes("other samples", properties.batch_dependence),
    **_in_both_modes("other positions", properties.position_dependence),
    "train/eval gap": properties.train_eval_gap,
    **_in_both_modes("batch of 1", inputs.single_sample),
    "time and memory": properties.cost,
    "time, compiled": compiled.cost,
}


@dataclass(frozen=True)
class NormCheck:
    """The `findings` about `norm`. `print` shows them as a table."""

    norm: str
    findings: list[Finding]

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict == "FAULT"]

    def __str__(self) -> str:
        lines, width = [], max(shutil.get_terminal_size((120, 0)).columns, 80)
        for shape, findings in groupby(self.findings, lambda finding: finding.shape):
            lines.append(f"{self.norm} on input of shape {shape}")
            for _, check, verdict, detail in findings:
                start = f"  {verdict:9}{check:29}"
                lines.append(textwrap.fill(detail, width, initial_indent=start, subsequent_indent=" " * len(start)))
            lines.append("")
        failed = dict.fromkeys(fault.check for fault in self.faults)
        return "\n".join([*lines, f"Faults: {'; '.join(failed)}." if failed else "No faults."])


def check_norm(norm: NormChoice, shape: Sequence[int] | None = None, *, feature_axis: int = 1) -> NormCheck:
    """Check a norm for faults, and measure its properties. `norm` is anything that `nn.make_norm` takes.

    `shape` is the input's, with the batch first. By default (32, 64, 4, 4) and (32, 64) are both tried, and a norm
    need only take one of them; tokens (4, 8, 64) then show whether it mixes positions. For every check on tokens or
    heads, give their shape and `feature_axis=-1`.

    The checks run on the CPU, and leave the random state as it was.
    """
    if shape is not None and not (
        len(shape) > 1 and shape[0] > 1 and min(shape) > 0 and np.prod(shape, dtype=float) <= _MAX_VALUES
    ):
        raise ValueError(
            f"shape must be (N, C, ...) with at least 2 samples and at most {_MAX_VALUES:,} values, not {tuple(shape)}"
        )
    norm = as_name(norm)
    shapes = [shape] if shape is not None else _SHAPES if feature_axis == 1 else [_TOKENS]
    specimens = [Specimen(norm, tuple(each), feature_axis) for each in shapes]
    findings = []
    with kept_random_state(), enable_grad(), np.errstate(all="ignore"):
        _require_buildable(specimens)
        refusals = [_refusal(specimen) for specimen in specimens]
        for specimen, refusal in zip(specimens, refusals, strict=True):
            if refusal:
                findings.append(
                    Finding(specimen.shape, "takes this input", "FAULT" if all(refusals) else "note", refusal)
                )
            else:
                findings += _reading(specimen)
                findings += [Finding(specimen.shape, name, *_run(check, specimen)) for name, check in _CHECKS.items()]
        if shapes is _SHAPES and not refusals[1]:
            findings += _on_tokens(Specimen(norm, _TOKENS, -1))
    return NormCheck(norm, findings)


def _reading(specimen: Specimen) -> list[Finding]:
    reading = vars(specimen.new()).get("_reading")
    return [Finding(specimen.shape, "built as", "property", reading)] if reading else []


def _on_tokens(tokens: Specimen) -> list[Finding]:
    if refusal := _refusal(tokens):
        return [Finding(_TOKENS, "takes this input", "note", refusal)]
    names = [name for name in _CHECKS if name.startswith("other positions")]
    return _reading(tokens) + [Finding(_TOKENS, name, *_run(_CHECKS[name], tokens)) for name in names]


def _require_buildable(specimens: list[Specimen]) -> None:
    """A wrong name, file or option is the caller's mistake, and no finding about a norm."""
    errors = []
    for specimen in specimens:
        try:
            specimen.new()
            return
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _refusal(specimen: Specimen) -> str | None:
    try:
        shape = output(train_on(specimen.new(), map(specimen.batch, range(TRIES))), specimen.batch(), True).shape
    except Exception as error:
        return f"no ({describe(error)})"
    return None if shape == specimen.shape else f"no (the output has shape {shape})"


def _run(check: Callable[[Specimen], Result], specimen: Specimen) -> Result:
    try:
        return check(specimen)
    except Exception as error:  # the other checks still have something to say
        return "FAULT", f"raised {describe(error)}"
