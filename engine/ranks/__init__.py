"""Tensor parallelism's processes: rank 0 runs the engine, and the others follow its plans."""
