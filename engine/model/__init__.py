"""What a model computes: its description, its layers, and their weights on a device."""
