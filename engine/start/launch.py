"""Bring ranks together: start them on this machine, or meet those that torchrun has started."""

import itertools
import json
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

from ...kernels.ops import StartupError
from ..checkpoint.config import one_line
from ..children import start_child
from ..config import EngineConfig
from ..ranks.group import Group, Place, dist

_PATIENCE = timedelta(hours=1)  # another machine may still be downloading the model
_meetings = itertools.count()


def place_of(config: EngineConfig) -> Place:
    ranks = config.tensor_parallel_size
    if ranks == 1 or not under_torchrun():
        return Place(0, ranks, 0, ranks)
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    place = Place(*(int(os.environ[name]) for name in names))
    if place.ranks != ranks:
        raise StartupError(f"tensor_parallel_size is {ranks}, but torchrun has {place.ranks} ranks")
    return place


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def meet(place: Place, nccl: bool, store: Any = None) -> Group:
    """Without a store, torchrun's is used."""
    try:
        if store is None:
            store, _, _ = next(dist.rendezvous("env://", timeout=_PATIENCE))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
            store = dist.PrefixStore(f"isotoken/{attempt}/{next(_meetings)}", store)
        store.set(_arrival(place.rank), "")
        store.wait([_arrival(rank) for rank in range(place.ranks)], _PATIENCE)
        return Group(place, store, nccl)
    except RuntimeError as error:
        raise StartupError(f"the ranks cannot connect: {one_line(error)}") from error


def lead(config: EngineConfig, place: Place, nccl: bool, followers: ExitStack) -> Group:
    """Rank 0's group. Closing `followers` ends any ranks that had to be started."""
    return meet(place, nccl, None if under_torchrun() else _start_followers(config, followers))


def _start_followers(config: EngineConfig, stack: ExitStack) -> Any:
    """They meet through a private file, so no port is opened for it."""
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="isotoken-ranks-"))
    store = dist.FileStore(path := os.path.join(folder, "store"))
    followers = {}
    for rank in range(1, config.tensor_parallel_size):
        # It ends when its stdin closes.
        process = stack.enter_context(start_child(f"{__package__}.follower", stdin=subprocess.PIPE))
        stack.callback(process.kill)
        assert process.stdin is not None
        process.stdin.write(json.dumps([config.model_dump(), rank, path]).encode() + b"\n")
        process.stdin.flush()
        followers[rank] = process
    while not store.check([_arrival(rank) for rank in followers]):
        for rank, process in followers.items():
            if process.poll() is not None:
                raise StartupError(
                    f"rank {rank} ended with status {process.returncode} as it started"
                )
        time.sleep(0.05)
    return store


def _arrival(rank: int) -> str:
    return f"arrived/{rank}"
