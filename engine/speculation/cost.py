"""How long a step takes: a fixed model of each device, so that nothing is timed at run time.

A time is given as the bytes of weights that could be read in it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..model.model import Model


@dataclass(frozen=True)
class StepTime:
    busy: Callable[[int], float]  # by the step's rows
    gap: Callable[[int], float]  # by its sequences: the device's idle time, if it is waited for


def on_gpu(weights: float, layers: int, rows: int) -> float:
    """However small a layer is, it has its launches. 128 rows double a step's time."""
    return (weights + 80e6 * layers) * (1 + rows / 128)


def on_cpu(weights: float, layers: int, rows: int) -> float:
    """Arithmetic hides behind the reading of the weights, until at 7 rows it takes as long."""
    return weights * math.hypot(1, rows / 7) + 5e6 * layers


def gap_on_gpu(sequences: int) -> float:
    """While the host digests one step and prepares the next."""
    return 1.4e9 + 35e6 * sequences


def gap_on_cpu(sequences: int) -> float:
    """The host is the device, so its time is spent whether or not it waits."""
    return 0.0


def step_time(model: Model) -> StepTime:
    """Of a small step, which reads only the chosen experts."""
    chosen = model.routers.chosen if model.routers else 1
    weights = sum(
        part.data.nbytes * (chosen / part.experts if part.experts else 1)
        for matrix in [*model.matrices, model.head]
        for part in matrix.parts or [matrix]
    )
    busy, gap = {"cuda": (on_gpu, gap_on_gpu), "cpu": (on_cpu, gap_on_cpu)}[model.ops.device.type]
    return StepTime(partial(busy, weights, len(model.cache_specs)), gap)
