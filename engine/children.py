"""How the engine's process, and each further rank's, is started. This imports no torch."""

import os
import subprocess
import sys
from typing import Any


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def start_child(module: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    # By default an idle OpenMP thread spins for milliseconds. Where cores are shared, that starves
    # the thread that it waits for. OpenMP reads this once, when torch is imported.
    brief_spin = {} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": "2000"}
    # -P keeps the working directory off its import path.
    command = [sys.executable, "-P", "-m", module, *arguments]
    return subprocess.Popen(command, env={**brief_spin, **os.environ}, **options)
