"""How the engine's process, and each further rank's, is started. This imports no torch."""

import gc
import importlib
import os
import signal
import subprocess
import sys
from typing import Any


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def start_child(module: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """Run the module's `main`, which must call `resume_collecting` before it loads weights."""
    # By default an idle OpenMP thread spins for milliseconds. Where cores are shared, that starves
    # the thread that it waits for. OpenMP reads this once, when torch is imported.
    brief_spin = {} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": "2000"}
    # -P keeps the working directory off its import path.
    command = [sys.executable, "-P", "-m", __name__, module, *arguments]
    return subprocess.Popen(command, env={**brief_spin, **os.environ}, **options)


def resume_collecting() -> None:
    """Imports make little garbage and many objects, so the collector skips them for good."""
    gc.freeze()
    gc.enable()


def _run(module: str, *arguments: str) -> None:
    # Ctrl-C and service managers signal the whole group. The parent drains, and then ends us.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    gc.disable()
    importlib.import_module(module).main(*arguments)


if __name__ == "__main__":
    _run(*sys.argv[1:])
