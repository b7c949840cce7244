"""A request may name the model and the fingerprint that it is meant for."""

from collections.abc import Collection

from .bodies import Addressed
from .errors import ApiError


def check_name(asked: str, name: str) -> None:
    if asked != name:
        message = f"model: {asked!r} is not served here; this server has {name!r}"
        raise ApiError(404, message, "model", "model_not_found")


def check_address(body: Addressed, name: str, fingerprint: str, earlier: Collection[str]) -> None:
    """`earlier` is what earlier releases called the fingerprint's bits."""
    check_name(body.model or name, name)
    if body.system_fingerprint not in (None, fingerprint, *earlier):
        message = f"system_fingerprint: this server's is {fingerprint}, so replies may differ"
        raise ApiError(400, message, "system_fingerprint", "fingerprint_mismatch")
