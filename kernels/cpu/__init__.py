"""Numba kernels in the portable arithmetic: fp32, IEEE operations only, sums in a fixed order.

Vector lanes and threads always take different outputs, so neither can change a bit.
"""
