"""Tensors only: loading a checkpoint, the decoder, and running its steps on a device."""
