"""Sampling settings, and the per-slot state that the sampling kernels work on.

This package knows rows and slots, not requests.
"""
