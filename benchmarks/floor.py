"""The time that a workload would take at the hardware's ceiling, from its bytes and operations.

Prompts come first, and then one step for each further token. Each of these takes the longer of
reading its bytes and doing its operations. Only products and attention count, in a 16-bit type.
"""

from collections.abc import Sequence

from .shapes import Shape

BANDWIDTH = 3.0e12  # bytes a second, on an H100
OPERATIONS = 800e12  # a second
SEQUENCES = 256  # that run at once, in every benchmark

Sizes = Sequence[tuple[int, int]]  # each request's prompt and output tokens


def floor_seconds(shape: Shape, sizes: Sizes) -> float:
    """Requests beyond SEQUENCES wait for a later wave, which reads the weights again."""
    waves = (sizes[start : start + SEQUENCES] for start in range(0, len(sizes), SEQUENCES))
    return sum(_wave(shape, wave) for wave in waves)


def cache_values(shape: Shape) -> int:
    """How many numbers the cache holds for a token."""
    return 2 * shape["num_hidden_layers"] * shape["num_key_value_heads"] * _head_width(shape)


def _wave(shape: Shape, sizes: Sizes) -> float:
    prompts = [prompt for prompt, _ in sizes]
    causal = sum(prompt * (prompt + 1) // 2 for prompt in prompts)
    total = _pass(shape, len(prompts), tokens=sum(prompts), pairs=causal, cached=sum(prompts))
    for step in range(1, max(output for _, output in sizes)):
        lengths = [prompt + step for prompt, output in sizes if step < output]
        rows = len(lengths)
        keys = sum(lengths)
        total += _pass(shape, rows, tokens=rows, pairs=keys, cached=keys)
    return total


def _pass(shape: Shape, rows: int, tokens: int, pairs: int, cached: int) -> float:
    """`rows` of logits, `tokens` through the layers, and `pairs` of a query and a key."""
    width = shape["hidden_size"]
    layers = shape["num_hidden_layers"]
    queries = shape["num_attention_heads"] * _head_width(shape)
    keys = shape["num_key_value_heads"] * _head_width(shape)
    trunk = layers * width * (2 * queries + 2 * keys + 3 * shape["intermediate_size"])
    head = width * shape["vocab_size"]
    operations = 2 * (trunk * tokens + head * rows) + 4 * layers * queries * pairs
    moved = 2 * (trunk + head + cache_values(shape) * cached)
    return max(moved / BANDWIDTH, operations / OPERATIONS)


def _head_width(shape: Shape) -> int:
    return shape.get("head_dim") or shape["hidden_size"] // shape["num_attention_heads"]
