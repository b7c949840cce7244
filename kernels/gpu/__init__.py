"""Triton kernels. The order of every sum is fixed, and only the tiles around it vary."""
