"""Derivatives on demand, and the checks that they are right."""

from minidl.autograd.checks import gradcheck, gradgradcheck
from minidl.autograd.gradients import grad

__all__ = ["grad", "gradcheck", "gradgradcheck"]
