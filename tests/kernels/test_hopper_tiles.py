"""Hopper's own products have the reference's bits. The start-up check would quietly drop others."""

import pytest
import torch
from harness import noise, ops_for, rows_of, same_bits
from quantised_cases import FORMS, quantised

from isotoken.kernels.ops import Epilogue

pytest.importorskip("triton")

from isotoken.kernels.gpu import hopper
from isotoken.kernels.gpu.matmul import kernel_hopper
from isotoken.kernels.gpu.matmul_general import tiles_hopper

GATED = Epilogue("silu", gated=True)
SOME = tiles_hopper.Tile(8, 64, span=4, relay=True), tiles_hopper.Tile(64, 64, span=1, together=2)
CASES = [
    *(("plain", tile) for tile in kernel_hopper._TILES),
    *(("int4", tile) for tile in tiles_hopper._PACKED),
    *(("group", tile) for tile in tiles_hopper._FP8),
    *((form, tile) for form in sorted(FORMS.keys() - {"int4", "int4, act-order"}) for tile in SOME),
    ("token", tiles_hopper._FP8[0]),
]


@pytest.mark.hopper
@pytest.mark.parametrize(("form", "tile"), CASES, ids=str)
def test_a_tile_has_the_references_bits_alone_and_in_a_crowd(form, tile):
    """The inputs go round every ring, and end inside a stage.

    A crowd finds the weights in the L2 cache, so a stage that is let go too soon is soon refilled.
    """
    dtype = torch.float16 if "zeros" in form else torch.bfloat16
    ops = ops_for("cuda", dtype)
    inputs = 7040 if form in ("group", "token") else 6976
    stored = noise(1, 256, inputs).to(dtype) / 64
    if form != "plain":
        stored = quantised(form, dtype, 256, inputs=inputs)
    weight = ops.pack(stored, noise(0, 256).to(dtype), GATED)
    x = rows_of(ops, noise(2, tile.rows + 3, inputs))
    expected = ops.linear(x, weight)
    assert expected.isfinite().all() and expected.any()
    assert same_bits(tile(x, weight), expected)
    crowd = ops.as_rows(x.repeat(200, 1))
    expected = expected.repeat(200, 1).view(torch.int16)
    assert all(tile(crowd, weight).view(torch.int16).equal(expected) for _ in range(100))


@pytest.mark.parametrize(
    ("rows", "outputs", "expected"),
    [
        (8, 4096, [(8, 1)]),
        (8, 28672, [(8, 1), (8, 4)]),
        (32, 132 * 64, [(32, 1)]),
        (32, 133 * 64, [(32, 1), (32, 2)]),
        (48, 6144, [(32, 1), (32, 2), (64, 1), (64, 1)]),
    ],
)
def test_programs_share_a_processor_only_if_there_are_too_many(
    rows, outputs, expected, monkeypatch
):
    monkeypatch.setattr(hopper, "processors", lambda: 132)
    offered = [tile for tile in tiles_hopper._PACKED if not tile.relay]
    tiles = hopper.worth_timing(offered, rows, outputs)
    assert [(tile.rows, tile.together) for tile in tiles] == expected
