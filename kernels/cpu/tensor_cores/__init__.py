"""A GPU's 16-bit arithmetic, bit for bit, on any CPU. docs/hopper.md defines it."""
