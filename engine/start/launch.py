"""Bring ranks together: start them on this machine, or meet those that torchrun has started."""

import itertools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NoReturn

from ...kernels.ops import StartupError
from ..checkpoint.config import one_line
from ..children import start_child, under_torchrun
from ..config import EngineConfig
from ..ranks.group import Group, Place, dist

_PATIENCE = timedelta(hours=1)  # another machine may still be downloading the model
_meetings = itertools.count()

GiveUp = Callable[[str], NoReturn]  # takes the reason


@dataclass
class Ranks:
    group: Group
    closing: ExitStack = field(default_factory=ExitStack)  # on rank 0, closing it ends the others
    on_lost: GiveUp | None = None  # called from another thread


def place_of(config: EngineConfig) -> Place:
    ranks = config.tensor_parallel_size
    if ranks == 1 or not under_torchrun():
        return Place(0, ranks, 0, ranks)
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    place = Place(*(int(os.environ[name]) for name in names))
    if place.ranks != ranks:
        raise StartupError(f"tensor_parallel_size is {ranks}, but torchrun has {place.ranks} ranks")
    return place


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


def connect(config: EngineConfig, place: Place, nccl: bool) -> Ranks:
    """Rank 0's side. It starts the others, unless torchrun has."""
    with ExitStack() as closing:
        followers = closing.enter_context(ExitStack())
        group = meet(place, nccl, None if under_torchrun() else _start_followers(config, followers))
        closing.callback(group.close)
        ranks = Ranks(group, closing.pop_all())

    def ended() -> None:
        if group.lost is not None and ranks.on_lost is not None:
            followers.close()
            ranks.on_lost(group.lost)

    group.watch(ended)
    return ranks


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
