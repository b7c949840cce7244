"""Where isotoken keeps what it can rebuild: compiled kernels and digests of weights."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("ISOTOKEN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "isotoken"
