"""Seeds. Those that we choose stay below 2^53, so that JavaScript clients can send them back."""

import hashlib
import secrets

_SAFE_BITS = 53


def resolve_seed(seed: int | None) -> int:
    """The unsigned seed that a request uses. Call it once, at the boundary."""
    if seed is None or seed == -1:
        return secrets.randbits(_SAFE_BITS)
    return seed % 2**64


def choice_seed(seed: int, index: int) -> int:
    """Choice 0 keeps the request's seed. A hash keeps nearby seeds from sharing the others."""
    if index == 0:
        return seed
    digest = hashlib.sha256(seed.to_bytes(8, "little") + index.to_bytes(8, "little")).digest()
    return int.from_bytes(digest[:8], "little") >> (64 - _SAFE_BITS)
