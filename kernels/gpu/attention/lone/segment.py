"""A query's walk over one segment, with keys as the left factor, which leaves no idle rows.

The ring holds its page as it was before this step, so its own key and value come from registers.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, mma_v2

from ...arithmetic import LOG2_E, MASKED
from ...formulas import grid_weights, power_of_two, soft_cap
from ...hopper import release
from ..kernel import BLOCK, NO_SCORE

# A product's columns are the query heads that share a key-value head.
SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, SUMS.value, 2))
RIGHT = gl.constexpr(gl.DotOperandLayout(1, SUMS.value, 2))
BY_HEAD = gl.constexpr(gl.SliceLayout(0, SUMS.value))

State = tuple[gl.tensor, gl.tensor, gl.tensor]  # top, mass, total [width, heads]
Bundle = tuple[Any, ...]


@gluon.jit
def shift_of(behind: gl.tensor) -> gl.tensor:
    """A query's own page is loaded so many rows further down, and its unused end is not read.

    Zeros come first instead. They are whole groups of a sum, and so change no bit.
    """
    return gl.maximum(BLOCK - 1 - behind, 0) // 16 * 16


@gluon.jit
def _scores(ring: "Bundle", turn: gl.tensor, queries: gl.tensor) -> gl.tensor:
    ks, _, full, _ = ring
    stage = turn % full.shape[0]
    mbarrier.wait(full.index(stage), turn // full.shape[0] & 1)
    nothing = gl.zeros([BLOCK, queries.shape[1]], gl.float32, SUMS)
    return mma_v2(ks.index(stage).load(LEFT), queries, nothing)


@gluon.jit
def _seen(
    scores: gl.tensor, behind: gl.tensor, window: gl.tensor, scale: gl.tensor, CAP: gl.constexpr
) -> gl.tensor:
    """Capped, masked, and given whole to every warp. The first key is `behind` the query."""
    if CAP is not None:
        scores = soft_cap(scores * scale, CAP, False)
    distance = behind - gl.arange(0, BLOCK, gl.SliceLayout(1, SUMS))[:, None]
    scores = gl.where(distance.to(gl.uint32) < window.to(gl.uint32), scores, MASKED)
    return gl.convert_layout(scores, RIGHT)


@gluon.jit
def _absorb(state: "State", scores: gl.tensor, values: gl.tensor, rate: gl.tensor) -> "State":
    top = gl.maximum(state[0], gl.ceil(gl.max(scores, 0) * rate))
    shrink = gl.convert_layout(power_of_two(state[0] - top), BY_HEAD)[None, :]
    weights = grid_weights(scores, rate, top[None, :], values.dtype)
    mass = mma_v2(gl.full([16, BLOCK], 1, values.dtype, LEFT), weights, state[1] * shrink)
    return top, mass, mma_v2(values, weights, state[2] * shrink)


@gluon.jit
def walk_segment(
    ring: "Bundle",
    turn: gl.tensor,
    newest: "Bundle",
    behind: gl.tensor,
    count: gl.tensor,
    window: gl.tensor,
    scale: gl.tensor,
    CAP: gl.constexpr,
) -> "State":
    """Walk `count` blocks. One's scores are found while the one before is absorbed."""
    _, vs, _, free = ring
    queries, key, value = newest
    STAGES: gl.constexpr = free.shape[0]
    WIDTH: gl.constexpr = queries.shape[0]
    COLUMNS: gl.constexpr = queries.shape[1]
    rate = scale * LOG2_E if CAP is None else LOG2_E
    state = (
        gl.full([COLUMNS], NO_SCORE, gl.float32, gl.SliceLayout(0, RIGHT)),
        gl.zeros([16, COLUMNS], gl.float32, SUMS),
        gl.zeros([WIDTH, COLUMNS], gl.float32, SUMS),
    )
    scores = _scores(ring, turn, queries)
    own = mma_v2(key[None, :].broadcast_to(BLOCK, WIDTH), queries, gl.zeros_like(scores))
    for _block in range(count - 1):
        seen = _seen(scores, behind, window, scale, CAP)
        scores = _scores(ring, turn + 1, queries)
        state = _absorb(state, seen, vs.index(turn % STAGES).permute((1, 0)).load(LEFT), rate)
        release(free.index(turn % STAGES))
        behind -= BLOCK
        turn += 1
    window = gl.minimum(window, behind + 1)
    behind += shift_of(behind)
    scores = gl.where(gl.arange(0, BLOCK, gl.SliceLayout(1, SUMS))[:, None] == behind, own, scores)
    seen = _seen(scores, behind, window, scale, CAP)
    values = vs.index(turn % STAGES).permute((1, 0)).load(LEFT)
    is_own = gl.arange(0, BLOCK, gl.SliceLayout(0, LEFT))[None, :] == behind
    top, mass, total = _absorb(state, seen, gl.where(is_own, value[:, None], values), rate)
    release(free.index(turn % STAGES))
    return gl.convert_layout(top, BY_HEAD), gl.max(mass, 0), total
