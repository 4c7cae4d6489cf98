"""See what the engine does: record and draw the tape, step through backward, find a NaN, summarize a model."""

from minidl.explain.anomaly import detect_anomaly
from minidl.explain.fusions import fusion
from minidl.explain.summaries import summary
from minidl.explain.tape import Tape

__all__ = ["Tape", "detect_anomaly", "fusion", "summary"]
