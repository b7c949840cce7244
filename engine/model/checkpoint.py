"""Weights from safetensors files, read one tensor at a time."""

import contextlib
import hashlib
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...kernels.ops import StartupError, cache_folder
from .weights import EMBEDDING, HEAD

_DTYPES = torch.bfloat16, torch.float16, torch.float32


class Checkpoint:
    def __init__(self, files: list[Path]) -> None:
        self._files = files
        self._homes = {name: file for file in files for name in _names(file)}

    @property
    def dtype(self) -> torch.dtype:
        return self._read(EMBEDDING).dtype

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self._digests, sort_keys=True).encode()).hexdigest()

    @property
    def has_own_head(self) -> bool:
        return HEAD in self._homes and self._digests[HEAD] != self._digests.get(EMBEDDING)

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
        tensor = self._read(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{name} has shape {tuple(tensor.shape)}, but the config says {shape}"
            )
        return tensor.to(device)

    def _read(self, name: str) -> Tensor:
        if name not in self._homes:
            raise StartupError(f"the checkpoint has no tensor {name}")
        tensor = _mapped(self._homes[name], name)
        if tensor.dtype not in _DTYPES:
            raise StartupError(f"{name} is {tensor.dtype}; only bf16, fp16 and fp32 are supported")
        return tensor

    @cached_property
    def _digests(self) -> dict[str, str]:
        return {name: digest for file in self._files for name, digest in _digests(file).items()}


def _names(file: Path) -> list[str]:
    try:
        with safe_open(file, "pt") as opened:
            return list(opened.keys())
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{file} is damaged or incomplete: {error}") from error


def _mapped(file: Path, name: str) -> Tensor:
    # Mapped afresh for each tensor, so that its pages leave our memory when it does.
    with safe_open(file, "pt") as opened:
        tensor: Tensor = opened.get_tensor(name)
    return tensor


def _digests(file: Path) -> dict[str, str]:
    """Each tensor's digest, remembered for as long as the file stays untouched."""
    status = file.stat()
    # Unlike the modification time, the change time cannot be set back.
    stamp = file.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    note = cache_folder() / "digests" / hashlib.sha256(repr(stamp).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(note.read_bytes()))
    names = _names(file)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        digests = dict(zip(names, pool.map(lambda name: _digest(file, name), names), strict=True))
    with contextlib.suppress(OSError):  # without a writable cache, every start hashes again
        note.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=note.parent, delete=False) as draft:
            json.dump(digests, draft)
        os.replace(draft.name, note)
    return digests


def _digest(file: Path, name: str) -> str:
    tensor = _mapped(file, name)
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
