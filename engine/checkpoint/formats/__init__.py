"""Quantised checkpoints: what each method declares, and how it lays out its tensors."""
