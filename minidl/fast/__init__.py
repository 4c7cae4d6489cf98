"""All that is here only for speed. The core reaches it through `backend/seam.py`, and works without it."""

import os
import sys
import threading

compiling = threading.RLock()  # held while a plan is made, or a kernel is written, compiled or loaded
if sys.platform != "win32":  # a child would inherit the lock, but not the thread that holds it
    os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release)


class Unsupported(Exception):
    """The fast code cannot do this, so the plain ops will. Its message says why, to a user."""
