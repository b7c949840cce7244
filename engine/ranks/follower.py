"""A rank other than 0: load a shard, and carry out rank 0's plans for as long as it lives."""

import json
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from ...kernels.ops import StartupError
from ..assembly import Assembly
from ..config import EngineConfig
from ..model.refusals import one_line
from .group import Group, Place, RankLost, dist
from .launch import meet

_log = logging.getLogger(__name__)


def follow(config: EngineConfig, place: Place, store_path: str | None = None) -> NoReturn:
    """Ends the process, with status 0 if rank 0 closed the group."""
    # Ctrl-C and service managers signal every rank. Rank 0 drains, and then ends us.
    for number in signal.SIGINT, signal.SIGTERM:
        with suppress(ValueError):  # off the main thread
            signal.signal(number, signal.SIG_IGN)
    assembly = Assembly(config, place)
    group = meet(place, assembly.uses_nccl, store_path and dist.FileStore(store_path))
    group.watch(lambda: _end(group))
    try:
        [runner] = assembly.assemble(group).runners
        while True:
            for plan in group.hear():
                runner.carry_out(plan)
    except Exception as error:
        if not isinstance(error, StartupError | RankLost):
            _log.exception("Rank %d failed", place.rank)
        elif store_path is None:  # rank 0 says it too, but perhaps on another machine
            _log.error("Rank %d ends: %s", place.rank, error)
        if not isinstance(error, RankLost):
            group.fail(one_line(error))
        group.lost = one_line(error)
        _end(group)


def _end(group: Group) -> NoReturn:
    """The main thread may be stuck in a collective, which nothing else can interrupt."""
    sys.stdout.flush()
    os._exit(group.lost is not None)


def _end_with_rank_0() -> None:
    sys.stdin.read()
    os._exit(1)


if __name__ == "__main__":
    options, rank, path = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_rank_0, daemon=True).start()
    given = EngineConfig(**options)
    ranks = given.tensor_parallel_size
    follow(given, Place(rank, ranks, rank, ranks), path)
