"""Weights from safetensors files, read one tensor at a time."""

import contextlib
import hashlib
import itertools
import json
import math
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...kernels.ops import StartupError, cache_folder
from .files import refuse_pointer
from .weights import Product

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_OPENINGS = 256  # of one file, at most, to hash it
# A vision tower, and the masks and frequencies that older versions of transformers saved.
_SPARE = re.compile(r"vision_tower|multi_modal|inv_freq$|(attn|attention)\.(masked_)?bias$")
# What torch.compile, DDP, FSDP, activation checkpointing, Lightning and PEFT put into names.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module"
    r"|base_model\.model)\."
)


class Checkpoint:
    def __init__(self, files: list[Path], resized: tuple[int, int] | None = None) -> None:
        """`resized` is a vocabulary's stored size, and the size to cut it or pad it to."""
        self._files = files
        self._resized = resized
        self._homes: dict[str, Path] = {}
        self._spellings: dict[str, str] = {}  # stored names, by what they are without wrappers
        self._twins: dict[str, str] = {}  # tensors that the config ties, as `is_own` learns them
        self._read_names: set[str] = set()
        self.used: set[str] = set()
        for file in files:
            for name in _names(file):
                self._add(file, name)

    def _add(self, file: Path, name: str) -> None:
        home = self._homes.setdefault(name, file)
        if home != file and _digest(home, name) != _digest(file, name):
            raise StartupError(f"{home} and {file.name} hold different values of {name}")
        other = self._spellings.setdefault(_WRAPPERS.sub("", name), name)
        if other != name and _digest(self._homes[other], other) != _digest(file, name):
            raise StartupError(f"{file.parent} holds different values as {other} and as {name}")

    @property
    def dtype(self) -> torch.dtype:
        """The type that most weights have."""
        counts = dict.fromkeys(_DTYPES, 0)
        for _, kind, count in self._headers():
            if kind in counts:
                counts[kind] += count
        return _DTYPES[max(counts, key=counts.__getitem__)]

    @property
    def count(self) -> int:
        return sum(count for name, _, count in self._headers() if not _SPARE.search(name))

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self._digests, sort_keys=True).encode()).hexdigest()

    @property
    def unused(self) -> list[str]:
        return sorted(
            name for name in self._homes.keys() - self._read_names if not _SPARE.search(name)
        )

    def digest_of(self, names: Collection[str]) -> str:
        digests = {name: self._digests[self._stored_name(name)] for name in names}
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()

    def is_own(self, name: str, tied_to: str) -> bool:
        if not self._find(name):
            return False
        self._twins[tied_to] = name  # of a tied pair, some writers keep only the head
        return not torch.equal(self._read(name), self._read(tied_to))

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
        self.used.add(name)
        tensor = self._read(name)
        if tensor.shape[1:] == shape[1:] and (*tensor.shape[:1], *shape[:1]) == self._resized:
            padding = tensor.new_zeros(max(shape[0] - len(tensor), 0), *shape[1:])
            return torch.cat([tensor, padding]) if len(padding) else tensor[: shape[0]]
        return _shaped(name, tensor, shape)

    def stack(self, names: Sequence[str], shape: tuple[int, ...], device: torch.device) -> Tensor:
        if len(names) == 1:
            return self.tensor(names[0], shape, device)[None]
        self.used.update(names)
        pairs = zip(names, self._read_each(names), strict=True)
        return _stacked([_shaped(name, _plain(name, each), shape) for name, each in pairs], device)

    def holds(self, product: Product) -> bool:
        return self._find(product.names[0]) is not None

    def _headers(self) -> Iterator[tuple[str, str, int]]:
        """Each tensor's name, type and number of values."""
        for file in self._files:
            with safe_open(file, "pt") as opened:
                for name in list(opened.keys()):
                    stored = opened.get_slice(name)
                    yield name, stored.get_dtype(), math.prod(stored.get_shape())

    def _find(self, name: str) -> str | None:
        """A model saved without its head lacks the first part, and one with images adds a part."""
        inner = name.partition(".")[2]
        spellings = name, inner, f"language_model.{name}", f"model.language_model.{inner}"
        found = (self._spellings.get(_WRAPPERS.sub("", spelling)) for spelling in spellings)
        return next(filter(None, found), None)

    def _stored_name(self, name: str) -> str:
        if (stored := self._find(name) or self._find(self._twins.get(name, name))) is None:
            raise StartupError(f"the checkpoint has no tensor {name}")
        return stored

    def _read(self, name: str) -> Tensor:
        return _plain(name, next(self._read_each([name])))

    def _read_each(self, names: Sequence[str]) -> Iterator[Tensor]:
        stored = list(map(self._stored_name, names))
        self._read_names.update(stored)
        for file, run in itertools.groupby(stored, self._homes.__getitem__):
            yield from _mapped(file, list(run))

    @cached_property
    def _digests(self) -> dict[str, str]:
        return {name: digest for file in self._files for name, digest in _digests(file).items()}


def _names(file: Path) -> list[str]:
    try:
        with safe_open(file, "pt") as opened:
            return list(opened.keys())
    except (SafetensorError, OSError) as error:
        refuse_pointer(file)
        raise StartupError(f"{file} is damaged or incomplete: {error}") from error


def _mapped(file: Path, names: Sequence[str]) -> list[Tensor]:
    # Mapped afresh each time, so that the pages leave our memory when the tensors do.
    with safe_open(file, "pt") as opened:
        return list(map(opened.get_tensor, names))


def _plain(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in _DTYPES.values():
        raise StartupError(f"{name} is {tensor.dtype}; only bf16, fp16 and fp32 are supported")
    return tensor


def _shaped(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape:
        raise StartupError(f"{name} has shape {tuple(tensor.shape)}, but the config says {shape}")
    return tensor


def _stacked(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    first = tensors[0]
    if len(tensors) == 1:
        return first[None]
    dtype = first.dtype if all(each.dtype == first.dtype for each in tensors) else torch.float32
    stack = torch.empty(len(tensors), *first.shape, dtype=dtype, device=device)
    for place, tensor in zip(stack, tensors, strict=True):
        place.copy_(tensor)
    return stack


def _digests(file: Path) -> dict[str, str]:
    """Each tensor's digest, remembered for as long as the file stays untouched."""
    status = file.stat()
    # Unlike the modification time, the change time cannot be set back.
    stamp = file.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    key = hashlib.sha256(repr(stamp).encode()).hexdigest()
    note = cache_folder() / "digests" / f"{key}.sealed"
    with contextlib.suppress(OSError, ValueError):
        seal, _, text = note.read_text().partition("\n")
        if seal == _seal(key, text):
            return dict(json.loads(text))
    names = _names(file)
    # Opening a file parses its whole header, which is long if it lists thousands of experts.
    step = len(names) // _OPENINGS + 1
    runs = [names[start : start + step] for start in range(0, len(names), step)]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        found = itertools.chain.from_iterable(pool.map(partial(_digest_each, file), runs))
        digests = dict(zip(names, found, strict=True))
    with contextlib.suppress(OSError):  # without a writable cache, every start hashes again
        note.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=note.parent, delete=False) as draft:
            text = json.dumps(digests)
            draft.write(f"{_seal(key, text)}\n{text}")
        os.replace(draft.name, note)
    return digests


def _seal(key: str, text: str) -> str:
    """A note that is damaged, or is another file's, would silently change the fingerprint."""
    return hashlib.sha256(f"{key} {text}".encode()).hexdigest()


def _digest(file: Path, name: str) -> str:
    return _digest_each(file, [name])[0]


def _digest_each(file: Path, names: Sequence[str]) -> list[str]:
    digests = []
    for tensor in _mapped(file, names):
        digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        digests.append(digest.hexdigest())
    return digests
