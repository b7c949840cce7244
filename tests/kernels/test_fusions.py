"""One row's norm runs inside its product, with the bits of the two."""

from dataclasses import replace

import pytest
import torch
from harness import noise, ops_for, rows_of, same_bits

from isotoken.kernels.ops import Epilogue, Norm

pytest.importorskip("triton")
pytestmark = pytest.mark.hopper

from isotoken.kernels.gpu import fusions  # noqa: E402


def pair(ops, width, epilogue=Epilogue(), gain=None):  # noqa: B008
    norm = Norm(ops.pack_vector((1 + noise(0, width) / 4).to(gain or ops.dtype)), 1e-5)
    bias = noise(1, 250).to(ops.dtype) if epilogue.activation else None
    return norm, ops.pack(noise(2, 250, width).to(ops.dtype) / 32, bias, epilogue)


@pytest.mark.parametrize(
    ("width", "epilogue", "dtype", "gain"),
    [
        (64, Epilogue(), torch.bfloat16, None),
        (576, Epilogue("gelu"), torch.float16, None),
        (1152, Epilogue("gelu_tanh", gated=True), torch.bfloat16, torch.float32),
        (1536, Epilogue("silu", gated=True), torch.bfloat16, None),
    ],
    ids=str,
)
def test_a_row_alone_has_the_bits_that_it_has_among_others(width, epilogue, dtype, gain):
    ops = ops_for("cuda", dtype)
    norm, weight = pair(ops, width, epilogue, gain)
    ops.choose_fusions([(norm, weight)])
    residual, update = (rows_of(ops, noise(seed, 40, width)) for seed in (3, 4))
    summed, expected = ops.linear_after_norm(rows_of(ops, residual), update, norm, weight)
    for row in range(len(residual)):
        old = residual[row : row + 1]
        new, product = ops.linear_after_norm(old, update[row : row + 1], norm, weight)
        assert new is not old, "it was not fused"
        assert same_bits(new[0], summed[row]) and same_bits(product[0], expected[row])


def test_other_norms_and_wider_rows_keep_their_own_kernel():
    ops = ops_for("cuda")
    norm, weight = pair(ops, 64)
    others = [(replace(norm, centred=True), weight), (replace(norm, bias=norm.gain), weight)]
    others.append(pair(ops, 1600))
    ops.choose_fusions([(norm, weight), *others])
    for norm, weight in others:
        row = rows_of(ops, noise(3, 1, weight.inputs))
        assert ops.linear_after_norm(row, row.clone(), norm, weight)[0] is row


def test_the_check_refuses_a_norm_that_is_off_in_its_last_places():
    ops = ops_for("cuda")
    norm, weight = pair(ops, 1024, gain=torch.float32)

    def with_gain_times(factor):
        def fused(residual, update, norm, weight):
            norm = replace(norm, gain=norm.gain * factor)
            return ops.linear_after_norm(rows_of(ops, residual), update, norm, weight)

        return fused

    assert fusions.has_the_bits(with_gain_times(1), norm, weight)
    assert not fusions.has_the_bits(with_gain_times(1 + 2**-21), norm, weight)
