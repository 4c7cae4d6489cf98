import itertools
import sys
import threading
import tracemalloc

import minidl


def test_ctrl_c_at_any_line_of_a_backward_pass_leaves_recording_on(monkeypatch):
    # A trace function, unlike a signal, can raise just before a `with` block releases its lock.
    monkeypatch.setattr(sys.modules["minidl.tensor.backward"], "_accumulating", threading.RLock())
    x = minidl.ones(2, requires_grad=True)
    for line in itertools.count():
        loss, lines = (x * x).sum(), itertools.count()

        def interrupt(frame, event, _, line=line, lines=lines):
            if event == "line" and "minidl" in frame.f_code.co_filename and next(lines) == line:
                raise KeyboardInterrupt
            return interrupt

        sys.settrace(interrupt)
        try:
            loss.backward()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert minidl.is_grad_enabled(), f"at line {line}"
    assert line > 100


def test_writing_row_by_row_keeps_no_copy_for_each_row():
    x = minidl.ones(64, 4096, dtype=minidl.float64, requires_grad=True)
    tracemalloc.start()
    try:
        h = x * 1
        for row in range(len(h)):
            h[row] *= 2
        h.sum().backward()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (x.grad == 2).all() and peak < 6 * x.array.nbytes
