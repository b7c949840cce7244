"""Round plain weights to a format, for `--quantization fp8` and for dummy weights.

Every step is one IEEE operation, so every device gets the same codes.
"""

import torch
from torch import Tensor

from ....kernels.errors import StartupError
from ....kernels.ops import E4M3_LARGEST, Quantised
from ..weights import Product, Weights
from .format import Format, Quantisation
from .parts import E4M3, ceiling, paired, spread

_LEAST_PEAK = 1e-10  # so that weights that are all zero have a scale
_LARGEST = {"int4": 7.0, "int8": 127.0, "e2m1": 6.0, "e4m3": E4M3_LARGEST}
_E2M1_BORDERS = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0
_INPUT_SCALE = 1 / 16  # stands in for a stored one, and reaches activations of 28


def wanted(quantisation: Quantisation | None, product: Product) -> Format | None:
    """The format that a plain weight is to be rounded to, if any."""
    if quantisation is None or product.role != "linear":
        return None
    return quantisation.declared(product.module)


def quantise(
    weights: Weights, product: Product, format: Format, device: torch.device, dtype: torch.dtype
) -> Quantised:
    stack = weights.stack(product.names, product.shape, device).to(device)
    stack = stack.reshape(-1, *stack.shape[-2:])
    plain = (stack.mT if product.transposed else stack).flatten(0, 1)
    scheme = format.scheme(product.inputs, dtype)
    slab = (1 << (25 if device.type == "cuda" else 18)) // product.inputs + 1
    peaks = torch.cat([_peaks(rows, scheme.group) for rows in plain.split(slab)]).float()
    if not (is_finite := peaks.view(len(product.names), -1).isfinite().all(1)).all():
        name = product.names[is_finite.tolist().index(False)]
        raise StartupError(f"{name} has a value that is not finite, so it cannot be quantised")
    blocks = _peaks(peaks.unflatten(0, (product.count, -1)).mT, format.block or product.outputs).mT
    peaks = spread(blocks, format.block, product.outputs).clamp(min=_LEAST_PEAK)
    scales, factors, steps = _scales(peaks, format, dtype)
    groups = torch.arange(product.inputs, device=device) // scheme.group
    is_shuffled = format.shuffled and scheme.group < product.inputs
    if is_shuffled:
        groups = groups[(torch.arange(product.inputs) * 7919 % 104729).argsort(stable=True)]
    zeros = torch.full_like(steps, scheme.usual_zero, dtype=torch.uint8)
    if not format.symmetric:  # only dummy weights are, and any zeros near the middle suit them
        zeros += (peaks.view(torch.int32) % 3 == 0).to(torch.uint8)
    slabs = zip(plain.split(slab), steps.split(slab), zeros.split(slab), strict=True)
    codes = [_codes(x / step[:, groups], zero[:, groups], format) for x, step, zero in slabs]
    return Quantised(
        scheme,
        product.inputs,
        torch.cat(codes),
        scales,
        factors=factors,
        zeros=None if format.symmetric else zeros,
        group_of=groups.int().repeat(product.count, 1) if is_shuffled else None,
        input_scale=_INPUT_SCALE if format.input_scales == "stored" else None,
    )


def _peaks(values: Tensor, size: int) -> Tensor:
    """The largest magnitude of each `size` along the last axis."""
    length = values.shape[-1]
    size = min(size, length)
    padded = torch.nn.functional.pad(values.abs(), (0, ceiling(length, size) * size - length))
    return torch.unflatten(padded, -1, (-1, size)).amax(-1)


def _scales(
    peaks: Tensor, format: Format, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Scales and factors as they are stored, and what they come to in fp32."""
    # A GPU divides by a lone number by way of its reciprocal, which rounds otherwise.
    exact = peaks / torch.full_like(peaks, _LARGEST[format.codes])
    if format.scales == "power":
        exponents = (exact.view(torch.int32) >> 23) + 1
        return exponents.to(torch.uint8), None, (exponents << 23).view(torch.float32)
    if format.scales == "e4m3":
        largest = exact.amax(1, keepdim=True)
        limit = torch.full_like(largest, E4M3_LARGEST)
        unit = largest / limit
        scales = (exact / unit).clamp(max=E4M3_LARGEST).to(E4M3)
        factors = limit / largest if format.divided else unit
        return scales, factors[:, 0], scales.float() * unit
    scales = exact if format.scales == "float32" else exact.to(dtype)
    return scales, None, scales.float()


def _codes(numbers: Tensor, zeros: Tensor, format: Format) -> Tensor:
    if format.codes == "e4m3":
        return numbers.clamp_(-E4M3_LARGEST, E4M3_LARGEST).to(E4M3).view(torch.uint8)
    if format.codes == "e2m1":
        sizes = torch.bucketize(numbers.abs().contiguous(), numbers.new_tensor(_E2M1_BORDERS))
        return paired(sizes.to(torch.uint8) | numbers.signbit().to(torch.uint8) << 3)
    is_small = format.codes == "int4"
    codes = numbers.round_().add_(zeros).clamp_(0, 15 if is_small else 255).to(torch.uint8)
    return paired(codes) if is_small else codes
