"""The norm lab: check a norm, compare it with others, and probe what it does to a model."""

from minidl.lab.adaptation import adapted_scores
from minidl.lab.checks import check_norm
from minidl.lab.folder import load_comparison
from minidl.lab.probes import along_gradient, channel_statistics, sizes_by_depth, statistics_gap, top_hessian_eigenvalue
from minidl.lab.sweep import compare

__all__ = [
    "adapted_scores",
    "along_gradient",
    "channel_statistics",
    "check_norm",
    "compare",
    "load_comparison",
    "sizes_by_depth",
    "statistics_gap",
    "top_hessian_eigenvalue",
]
