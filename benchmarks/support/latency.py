"""From the stamped bytes of streamed completions to throughput and latencies.

Tokens are counted from `usage`, never from chunks. A chunk is one arrival however many tokens it
holds, so the time between tokens is the wait between chunks, as a reader would see it.
`tokens_per_chunk` says whether a server bunches them.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

Pieces = Iterable[tuple[float, bytes]]  # a body's bytes, each with when they came


class StreamError(Exception):
    """A reply that cannot be measured. The message is one line, meant for the user."""


@dataclass(frozen=True)
class Reply:
    sent: float  # just before connecting
    arrivals: list[float]  # of the chunks that hold tokens
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int


def read_reply(sent: float, pieces: Pieces) -> Reply:
    arrivals = []
    usage = None
    text = ""
    for moment, event in _events(pieces):
        if "error" in event:
            raise StreamError(f"the stream held an error: {event['error']}")
        usage = event.get("usage") or usage
        if choices := event.get("choices"):
            arrivals.append(moment)
            text = choices[0].get("text")
    if usage is None or not arrivals:
        raise StreamError("a stream ended without tokens or without usage")
    # A token may have no text, but some servers also close with a chunk that has no token.
    if not text and len(arrivals) > max(1, usage["completion_tokens"]):
        arrivals.pop()
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Reply(sent, arrivals, usage["prompt_tokens"], usage["completion_tokens"], cached)


def summary(replies: Sequence[Reply]) -> dict[str, float]:
    """One run's figures. Latencies are in milliseconds, over all of its requests."""
    seconds = max(reply.arrivals[-1] for reply in replies) - min(reply.sent for reply in replies)
    tokens = sum(reply.output_tokens for reply in replies)
    figures = {
        "seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "tokens_per_chunk": tokens / sum(len(reply.arrivals) for reply in replies),
    }
    first = [reply.arrivals[0] - reply.sent for reply in replies]
    between = [later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals)]
    for name, waits in ("first", first), ("between", between):
        if waits:
            figures |= {f"{name}_p{rank}": 1e3 * percentile(waits, rank) for rank in (50, 99)}
    return figures


def percentile(values: Iterable[float], rank: float) -> float:
    """Interpolated between the two nearest values, as NumPy's is."""
    ordered = sorted(values)
    place = (len(ordered) - 1) * rank / 100
    low, high = ordered[math.floor(place)], ordered[math.ceil(place)]
    return low + (high - low) * (place % 1)


def _events(pieces: Pieces) -> Iterator[tuple[float, dict]]:
    """Each event, with the moment at which its line was complete."""
    rest = b""
    for moment, piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                try:
                    yield moment, json.loads(data)
                except ValueError as error:
                    raise StreamError(f"an event is not JSON: {data[:100]!r}") from error
