"""What lies under the tape: array modules and devices, random state, and the seam that fast kernels plug into."""
