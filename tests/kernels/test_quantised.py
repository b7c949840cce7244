"""A quantised weight gives the bits of its plain twin. FP8 activations follow their definition."""

import pytest
import torch
from harness import noise, ops_for, rows_of, same_bits
from kernel_checks import assert_close, exact
from quantised_cases import FORMS, FP8_INPUTS, quantised

from isotoken.kernels.ops import Epilogue

GATED = Epilogue("silu", gated=True)
BACKENDS = [
    ("cpu", torch.float16, "portable"),
    ("hopper", torch.bfloat16, "hopper"),
    pytest.param(("cuda", torch.float16, "portable"), marks=pytest.mark.gpu),
    pytest.param(("cuda", torch.bfloat16, "deterministic"), marks=pytest.mark.gpu),
]


@pytest.fixture(params=BACKENDS, ids=lambda backend: f"{backend[0]}-{backend[2]}")
def backend(request):
    device, dtype, mode = request.param
    return ops_for(device, dtype, mode=mode), dtype


@pytest.mark.parametrize("form", FORMS)
def test_a_product_has_the_bits_of_the_plain_twins(backend, form):
    ops, dtype = backend
    weight = quantised(form, dtype)
    bias = noise(1, 70).to(dtype)
    x = rows_of(ops, noise(2, 21, 300))
    twin = ops.linear(x, ops.pack(weight.values(), bias, GATED))
    assert twin.isfinite().all() and twin.any()
    assert same_bits(ops.linear(x, ops.pack(weight, bias, GATED)), twin)


def test_so_it_has_when_its_parts_are_stored_in_different_ways(backend):
    ops, dtype = backend
    parts = [quantised("int4", dtype, 20), noise(0, 15, 300).to(dtype), quantised("fp8", dtype, 35)]
    twin = torch.cat([parts[0].values(), parts[1], parts[2].values()])
    bias = noise(1, 70).to(dtype)
    x = rows_of(ops, noise(2, 5, 300))
    assert same_bits(*(ops.linear(x, ops.pack(each, bias, GATED)) for each in (parts, twin)))


def fp8_product(x, weight):
    """In float64, by the usual recipe."""
    x = exact(x)
    peaks = [part.abs().amax(1, keepdim=True).expand_as(part) for part in x.split(128, 1)]
    scales = torch.cat(peaks, 1) / 448
    if weight.scheme.input_scales == "token":
        scales = scales.amax(1, keepdim=True)
    scales = weight.input_scale or scales
    x = (x / scales).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scales
    by_input = weight.scales.double().repeat_interleave(weight.scheme.group, 1)[:, : x.shape[1]]
    return x @ (weight.codes.view(torch.float8_e4m3fn).double() * by_input).T


@pytest.mark.parametrize("form", FP8_INPUTS)
def test_fp8_activations_are_right_and_the_same_at_every_batch_size(backend, form):
    ops, dtype = backend
    weight = quantised(form, dtype)
    packed = ops.pack(weight)
    x = rows_of(ops, noise(2, 103, 300) * noise(3, 103, 1))
    whole = ops.linear(x, packed)
    assert_close(ops, whole, fp8_product(x, weight))
    for count in 1, 7, 97:
        assert same_bits(ops.linear(rows_of(ops, x[3 : 3 + count]), packed), whole[3 : 3 + count])


@pytest.mark.parametrize("form", FP8_INPUTS)
def test_a_row_of_zeros_gives_zeros_and_a_nan_stays_in_its_row(backend, form):
    ops, dtype = backend
    x = noise(2, 3, 300)
    x[0] = 0
    x[1, 200] = torch.nan
    out = ops.linear(rows_of(ops, x), ops.pack(quantised(form, dtype)))
    assert not out[0].any() and out[1].isnan().all() and out[2].isfinite().all()


@pytest.mark.parametrize("form", FP8_INPUTS)
@pytest.mark.parametrize(
    ("twin", "mode"),
    [
        pytest.param("cpu", "portable", marks=pytest.mark.gpu),
        pytest.param("hopper", "hopper", marks=pytest.mark.hopper),
    ],
)
def test_fp8_activations_give_the_same_bits_on_both_devices(form, twin, mode):
    weight = quantised(form, torch.bfloat16)
    x = noise(2, 103, 300) * noise(3, 103, 300).exp()
    both = ops_for("cuda", mode=mode), ops_for(twin)
    assert same_bits(*(ops.linear(rows_of(ops, x), ops.pack(weight)) for ops in both))


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [None, 6])
@pytest.mark.parametrize("form", [*FORMS, "group", "token"])
def test_every_faster_tile_passes_the_start_up_check(form, experts):
    """Or the check would quietly leave a model on the slow reference."""
    from isotoken.kernels.gpu.matmul_general import choice

    dtype = torch.float16 if "zeros" in form else torch.bfloat16
    ops = ops_for("cuda", dtype)
    bias = noise(0, 256 * (experts or 1)).to(dtype)
    weight = ops.pack(quantised(form, dtype, 256, experts or 1), bias, GATED, experts)
    sizes = [16, 320] if form in ("int4", "group") else [16]
    for size, x, _, admitted in choice.admitted_products(weight, dtype, sizes, chosen=2):
        offered = choice.candidates(weight, x, 2, size)
        assert {*admitted} >= {*offered} - {choice.Unpacked(choice.matmul.cublaslt_product)}


@pytest.mark.hopper
@pytest.mark.parametrize("form", ["group", "token"])
def test_cublaslt_follows_the_definition_of_fp8_activations(form):
    from isotoken.kernels.gpu.matmul_general import choice

    ops = ops_for("cuda")
    weight = ops.pack(quantised(form, ops.dtype, 256, inputs=512), None, GATED)
    x = rows_of(ops, noise(0, 256, 512))
    assert same_bits(choice.cublaslt_fp8_product(x, weight), ops.linear(x, weight))
