"""The compiler. `docs/compiler.md` explains it, and this is the order to read it in:

tracer, pending, notes    put ops off until a value is needed, and recognize a trace that has come before
trace, plans, stages      cut a trace into kernels and groups of light ops
fused                     puts what a compiled trace computes on the tape
lowering, symbolic        run a group, and its gradient rules, on arrays without values
values, schedule, loops   turn the resulting graph into nests of loops, for a device to generate code from
region                    runs those loops, forward and backward
"""

from minidl.fast.compiler.report import report
from minidl.fast.compiler.tracer import paused, traced

__all__ = ["paused", "report", "traced"]
