"""What the benchmarks share: shapes, workloads, ceilings, clients and tables."""
