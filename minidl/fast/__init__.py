"""All that is here only for speed. The core reaches it through `backend/seam.py`, and works without it."""


class Unsupported(Exception):
    """The fast code cannot do this, so the plain ops will. Its message says why, to a user."""
