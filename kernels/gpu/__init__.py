"""Triton kernels. The order of every sum is fixed, and only the tiles around it vary.

Triton evaluates a kernel's annotations, so those that name our own types are quoted.
"""
