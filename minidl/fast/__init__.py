"""All that is only there for speed. The core reaches it through `backend/seam.py`, and works without it."""
