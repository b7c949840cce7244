"""A random weight for each way that the kernels can be given one."""

import torch

from isotoken.kernels.ops import Quantised, Scheme

# codes, group, the scales' type, and what else it has
FORMS = {
    "int4": ("int4", 128, "own", ()),
    "int4, zeros, short groups": ("int4", 32, "own", ("zeros",)),
    "int4, act-order": ("int4", 32, torch.float16, ("zeros", "group_of")),
    "int8 by channel": ("int8", 300, torch.float32, ()),
    "mxfp4": ("e2m1", 32, torch.uint8, ()),
    "nvfp4": ("e2m1", 16, torch.float8_e4m3fn, ("factors", "divided")),
    "fp8": ("e4m3", 128, torch.float32, ()),
}
FP8_INPUTS = {"group": 128, "token": 1024, "stored": 1024}  # and the weights' group


def quantised(form, dtype, outputs=70, experts=1, inputs=300):
    draw = torch.Generator().manual_seed(outputs)
    input_scales = form if form in FP8_INPUTS else None
    codes, group, kind, has = FORMS.get(form) or ("e4m3", FP8_INPUTS[form], torch.float32, ())
    group = max(group, inputs) if group > 128 else group  # a scale for each output
    scheme = Scheme(codes, group, dtype, "divided" in has, input_scales)
    shape = outputs * experts, -(-inputs // group)

    def below(limit, *shape):
        return torch.randint(limit, shape, generator=draw).byte()

    stored = below(256, shape[0], inputs * scheme.bits // 8)
    stored[stored & 127 == 127] -= int(codes == "e4m3")  # no NaN
    size = {"int4": 0.02, "int8": 0.001, "e2m1": 0.03, "e4m3": 0.001}[codes]
    scales = ((torch.rand(shape, generator=draw) + 0.5) * size).to(dtype if kind == "own" else kind)
    order = torch.stack([torch.randperm(inputs, generator=draw) for _ in range(experts)])
    return Quantised(
        *(scheme, inputs, stored, below(4, *shape) + 120 if kind == torch.uint8 else scales),
        zeros=below(16, *shape) if "zeros" in has else None,
        factors=torch.rand(shape[0], generator=draw) + 0.5 if "factors" in has else None,
        group_of=(order // group).int() if "group_of" in has else None,
        input_scale=0.006 if form == "stored" else None,
    )
