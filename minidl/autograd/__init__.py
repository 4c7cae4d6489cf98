"""Derivatives on demand, and the checks that they are right."""

from minidl.autograd import functional
from minidl.autograd.checks import gradcheck, gradgradcheck
from minidl.autograd.function import Function
from minidl.autograd.gradients import grad

__all__ = ["Function", "functional", "grad", "gradcheck", "gradgradcheck"]
