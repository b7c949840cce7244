"""The experts that a request's tokens went to, as `return_routed_experts` reports them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Routers:
    """What the expert layers of a model choose."""

    layers: int  # dense ones are not counted
    experts: int  # in each layer
    chosen: int  # of those, for each token
