"""RoPE tables that are the same bits on every machine.

Maths libraries differ in their last place, so powers come from `decimal` and sines from a series.
Frequencies and angles are rounded to fp32 where transformers rounds them: at long contexts that
rounding is part of what the model was trained on.
"""

import math
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...kernels.ops import StartupError

Floats = NDArray[np.float32]

# π/2 in two parts. The first has so few bits that its multiples are exact.
_QUARTER_TURN, _QUARTER_TURN_REST = 1.5707963267341256, 6.077100506506192e-11
_SLAB = 1024  # positions worked on at a time


@dataclass(frozen=True)
class Rope:
    theta: float
    factor: float = 1.0  # frequencies are divided by this
    # Llama 3 does so only for those that turn slowly: (trained context, few turns, many turns).
    band: tuple[float, float, float] | None = None

    @classmethod
    def from_config(cls, given: dict[str, Any]) -> Self:
        def number(name: str) -> float:
            value = given.get(name)
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                raise StartupError(f"config.json is not valid: RoPE's {name} is {value!r}")
            return float(value)

        kind, theta = given.get("rope_type", "default"), number("rope_theta")
        if given.get("partial_rotary_factor", 1) != 1:
            raise StartupError("this model rotates part of each head, which is not supported")
        if kind == "default":
            return cls(theta)
        if kind == "linear":
            return cls(theta, number("factor"))
        if kind == "llama3":
            turns = number("low_freq_factor"), number("high_freq_factor")
            return cls(
                theta, number("factor"), (number("original_max_position_embeddings"), *turns)
            )
        raise StartupError(f"RoPE type {kind!r} is not supported, only default, linear and llama3")

    def table(self, width: int, positions: int) -> Floats:
        """[positions, width]: each angle's cosine, and then its sine."""
        frequencies, table = self._frequencies(width), np.empty((positions, width), np.float32)
        for start in range(0, positions, _SLAB):
            at = np.arange(start, min(start + _SLAB, positions), dtype=np.float32)
            table[start : start + _SLAB] = np.hstack(_cos_and_sin(at[:, None] * frequencies))
        return table

    def _frequencies(self, width: int) -> Floats:
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        power = Context(prec=30).power
        powers = [float(power(Decimal(self.theta), Decimal(x))) for x in exponents.tolist()]
        plain = np.float32(1) / np.array(powers, np.float32)
        slowed = plain / np.float32(self.factor)
        if self.band is None:
            return slowed
        context, few, many = self.band
        share = np.clip((context / (2 * math.pi / plain) - few) / (many - few), 0, 1)
        return np.asarray((1 - share) * slowed + share * plain, np.float32)


def _cos_and_sin(angles: Floats) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    quarters = np.rint(angles.astype(np.float64) / _QUARTER_TURN)
    r = angles - quarters * _QUARTER_TURN - quarters * _QUARTER_TURN_REST
    cos, sin, square = np.ones_like(r), np.ones_like(r), r * r
    for n in range(12, 0, -2):  # Taylor's series by Horner's rule; |r| <= π/4
        cos, sin = 1 - square * cos / (n * (n - 1)), 1 - square * sin / (n * (n + 1))
    sin *= r
    quadrant = quarters.astype(np.int64) % 4
    return np.choose(quadrant, [cos, -sin, -cos, sin]), np.choose(quadrant, [sin, cos, -sin, -cos])
