"""What every backend does to a weight's parts before it lays them out in its own way."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .quantised import Quantised, Weight, joined
from .tensors import PLAIN, Epilogue, Matrix

Pack = Callable[[Weight, Tensor | None, Epilogue, int | None], Matrix]


def packed(
    pack: Pack,
    weight: Weight | Sequence[Weight],
    bias: Tensor | None,
    epilogue: Epilogue,
    experts: int | None,
) -> Matrix:
    """One matrix if the parts are stored alike. Requantising them would change their values."""
    parts = [weight] if isinstance(weight, Tensor | Quantised) else weight
    if (whole := joined(parts)) is not None:
        return pack(whole, bias, epilogue, experts)
    assert experts is None
    matrices = tuple(pack(part, None, PLAIN, None) for part in parts)
    outputs = sum(matrix.outputs for matrix in matrices)
    if bias is not None:  # a backend orders it as it would the outputs
        bias = pack(bias[:, None], bias, epilogue, None).bias
    nothing = matrices[0].data[:0]
    return Matrix(nothing, outputs, matrices[0].inputs, bias, epilogue, parts=matrices)
