import pytest
from servers import Server


@pytest.fixture(scope="package")
def smol():
    """The default model, with default settings."""
    with Server("--device", "cpu") as server:
        yield server


@pytest.fixture(scope="package")
def small(tiny_sentencepiece, device):
    """A tiny model with a cache so small that requests get preempted."""
    capacity = "--kv-cache-tokens", 1280, "--max-num-batched-tokens", 96, "--max-num-seqs", 16
    with Server(tiny_sentencepiece, "--device", device, *capacity) as server:
        yield server
