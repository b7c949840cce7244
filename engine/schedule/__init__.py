"""Who computes what, and in which cache blocks. Integers only: testable without a model."""
