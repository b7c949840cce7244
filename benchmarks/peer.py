"""vLLM 0.35.0's figures. docs/performance.md says how they were taken."""

# Seconds for each workload, in the order of `workloads.WORKLOADS`: (ordinary, batch-invariant).
ENGINE = {
    ("llama-8b", "H100"): (
        (1.617, 2.278, 16.65, 16.98, 1.603, 2.263),
        (1.901, 2.654, 20.79, 20.85, 1.888, 3.556),
    ),
    ("llama-8b", "H200"): (
        (1.262, 1.868, 14.29, 14.58, 1.604, 1.858),
        (1.671, 2.355, 18.32, 18.31, 1.880, 3.346),
    ),
    ("qwen3-0.6b", "H100"): (
        (0.534, 0.841, 8.04, 8.23, 0.215, 0.677),
        (0.987, 1.224, 9.32, 9.84, 0.243, 2.043),
    ),
}

# Microseconds a step on an H100, by setting and rows.
SAMPLER = {
    "temperature": {1: 4, 32: 19, 256: 132},
    "top-p": {1: 57, 32: 252, 256: 997},
    "all": {1: 137, 32: 191, 256: 803},
}
