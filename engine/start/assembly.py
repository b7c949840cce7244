"""Start-up's steps on each rank, once connected: open, load, identify, check, allocate, capture."""

import hashlib
import logging
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...kernels.ops import Ops, StartupError, Wanted, open_ops
from ..adapters.bank import Bank
from ..checkpoint.config import one_line
from ..fingerprint import Provenance
from ..model.model import Model
from ..model.shard import Shard
from ..model.table import WeightTable
from ..progress import progress
from ..ranks.group import Group
from ..ranks.leader import Leader
from ..run.runner import Call, Runner, matrix_uses
from ..schedule.padding import Ladder
from . import memory, selftest
from .launch import Ranks
from .provenance import parts_without_weights, provenance_of
from .resolve import Loadable, Resolved

_log = logging.getLogger(__name__)

# Options in which ranks may differ. What the names among them lead to is in the fingerprint.
_OWN = {"model", "revision", "tokenizer", "chat_template", "spec_model", "device", "threads"}
_OWN |= {"lora_modules"}  # only rank 0 reads adapters

Chore = Callable[[], object]  # a little of start-up, which may be done between any two steps
Postpone = Callable[[Chore], None]


@dataclass(frozen=True)
class Checked:
    """A model whose kernels are chosen."""

    model: Model
    ladder: Ladder | None  # how its steps are padded, if they are
    uses_graphs: bool
    bank: Bank | None = None  # its slots for adapters


@dataclass(frozen=True)
class Assembled:
    runners: list[Runner]  # the served model's, and then any draft's
    pages: int  # of 64 tokens, in each one's cache
    provenance: Provenance
    parts: dict[str, str]  # those of the fingerprint that no weight enters
    on_disk: bool  # the served model's packed weights lie in a file
    group: Group | None


def assemble(
    resolved: Resolved, ranks: Ranks | None, postpone: Postpone | None = None
) -> Assembled:
    """Several ranks must capture in step with one another, so they can postpone nothing."""
    assert ranks is None or postpone is None
    with _naming_the_cause(resolved):
        return _assemble(resolved, ranks, postpone)


def _assemble(resolved: Resolved, ranks: Ranks | None, postpone: Postpone | None) -> Assembled:
    group = ranks.group if ranks else None
    shard = shard_of(resolved, group)
    parts = parts_without_weights(resolved)
    ops, on_disk = open_backend(resolved, resolved.served, shard, resolved.wanted)
    selftest.check_common(ops, resolved.served.dtype)
    served = load(resolved, resolved.served, ops, shard)
    bank = _bank(resolved, served)
    selftest.check_special(bank.model if bank else served, resolved.served.dtype)
    draft = _load_draft(resolved, resolved.draft) if resolved.draft else None
    provenance = identify(resolved, served, parts, group)
    checked = [check(resolved, served, resolved.config.deterministic, bank)]
    if draft is not None:
        checked.append(check(resolved, draft, deterministic=False))  # its bits reach no reply
    runners = [_runner(resolved, each, ranks if each.model is served else None) for each in checked]
    pages = allocate(resolved, runners, group)
    for each, runner in zip(checked, runners, strict=True):
        if each.uses_graphs:
            capture(resolved, runner, postpone)
    if group:
        group.everyone(0)  # start-up is over only when it is for all
    return Assembled(runners, pages, provenance, parts, on_disk, group)


def shard_of(resolved: Resolved, group: Group | None) -> Shard:
    place = resolved.place
    return Shard(place.rank, place.ranks, group.gather) if group else Shard()


def open_backend(
    resolved: Resolved, source: Loadable, shard: Shard, wanted: Wanted
) -> tuple[Ops, bool]:
    """Also says whether it keeps weights on disk."""
    held_as = torch.float32 if wanted == "unchecked" else source.dtype
    size = source.weights.size(held_as) // shard.ranks
    on_disk = resolved.device.type == "cpu" and memory.is_short(size, resolved.place.local_ranks)
    if on_disk and shard.rank == 0:
        _log.warning(
            "Memory is short for %.1f GiB of weights, so they are read from disk as they are used",
            size / 2**30,
        )
    ops = open_ops(resolved.device, source.dtype, wanted, resolved.threads, on_disk)
    ops.activate()
    return ops, on_disk


def load(resolved: Resolved, source: Loadable, ops: Ops, shard: Shard) -> Model:
    table = WeightTable(ops, source.weights, source.dtype)
    model = source.stored.spec.load(table, shard, resolved.capacity.length)
    if shard.rank == 0:
        warn_of_what_is_ignored(source)
    return model


def warn_of_what_is_ignored(source: Loadable) -> None:
    stored = source.stored
    for note in stored.quantisation.notes if stored.quantisation else ():
        _log.warning("%s: %s", stored.files.name, note)
    if unused := stored.unused(source.weights):
        _log.warning(
            "The config leaves %d stored tensors unused: %s", len(unused), one_line(unused)
        )


def identify(
    resolved: Resolved, served: Model, parts: dict[str, str], group: Group | None
) -> Provenance:
    """Find the fingerprint, and refuse a rank that would not give its bits."""
    provenance = provenance_of(resolved, served, parts)
    if group:  # ranks that torchrun started on other machines have files and flags of their own
        settings = provenance.fingerprint + resolved.config.model_dump_json(exclude=_OWN)
        marks = group.everyone(int.from_bytes(hashlib.sha256(settings.encode()).digest()[:7]))
        if odd := [rank for rank, mark in enumerate(marks) if mark != marks[0]]:
            raise StartupError(
                f"rank {odd[0]} differs from rank 0 in its flags, model files, GPU or libraries"
            )
    return provenance


def check(
    resolved: Resolved, model: Model, deterministic: bool, bank: Bank | None = None
) -> Checked:
    """Choose and check its kernels, and whatever runs between them."""
    config = resolved.config
    capacity = resolved.capacity
    ladder = None
    graphs = resolved.device.type == "cuda" and not config.enforce_eager
    if resolved.device.type == "cuda":
        rungs = Ladder(capacity.tokens, tensor_cores=model.ops.dtype != torch.float32)
        uses = matrix_uses(bank.model if bank else model, rungs)
        with progress("Checking kernels", len(uses), resolved.place.rank == 0) as done:
            model.ops.choose_attention(model.cache_specs)
            model.ops.choose_kernels(uses, done, model.routers.chosen if model.routers else 1)
        ladder = rungs if config.deterministic or graphs else None
    sizes = ladder.sizes if ladder else None
    model.check(capacity.length, sizes, deterministic)
    if graphs and not model.can_be_captured(capacity.length, sizes):
        _log.warning("This model's code waits for the GPU, so it runs without CUDA graphs")
        graphs = False
    return Checked(model, ladder, graphs, bank)


def allocate(resolved: Resolved, runners: Sequence[Runner], group: Group | None) -> int:
    """Every cache, on every rank, gets the same number of pages of 64 tokens."""
    pages = memory.cache_pages(
        resolved.config,
        resolved.device,
        resolved.capacity.length,
        layouts=[runner.layout for runner in runners],
        largest_steps=[runner.warm_up for runner in runners],
        local_ranks=resolved.place.local_ranks,
    )
    pages = min(group.everyone(pages)) if group else pages
    for runner in runners:
        runner.allocate(pages)
    return pages


def capture(resolved: Resolved, runner: Runner, postpone: Postpone | None) -> None:
    """The largest of each kind is never postponed: it takes the memory that the rest then share."""
    calls = runner.graph_calls()
    if postpone is None:
        with progress("Capturing CUDA graphs", len(calls), resolved.place.rank == 0) as done:
            runner.graphs.capture(calls, done)
        return
    largest = _largest_of_each_kind(calls)
    rest = [call for call in calls if call not in largest]
    runner.graphs.defer(largest + rest, at_once=len(largest))
    for call in rest:
        postpone(partial(runner.graphs.catch_up, *call))


def _largest_of_each_kind(calls: Sequence[Any]) -> list[Call]:
    """They come largest first, and a key is a name, a size, and what else sets its kernels."""
    firsts: dict[tuple[object, ...], Call] = {}
    for call in calls:
        name, _, *variant = call[0]
        firsts.setdefault((name, *variant), call)
    return list(firsts.values())


def _load_draft(resolved: Resolved, source: Loadable) -> Model:
    """Its bits reach no reply, so it need not follow a GPU's, which is slow on the CPU."""
    wanted = "deterministic" if resolved.wanted == "hopper" else resolved.wanted
    ops, _ = open_backend(resolved, source, Shard(), wanted)
    return load(resolved, source, ops, Shard())


def _bank(resolved: Resolved, served: Model) -> Bank | None:
    config = resolved.config
    if not config.has_lora:
        return None
    max_rows = Ladder(resolved.capacity.tokens).sizes[-1]
    return Bank(served, config.max_loras, config.max_lora_rank, max_rows)


def _runner(resolved: Resolved, checked: Checked, ranks: Ranks | None) -> Runner:
    arguments = checked.model, resolved.vocabulary, resolved.capacity, checked.ladder, checked.bank
    if ranks is not None and resolved.place.rank == 0:
        return Leader(ranks.group, ranks.closing, *arguments)
    return Runner(*arguments)


@contextmanager
def _naming_the_cause(resolved: Resolved) -> Iterator[None]:
    """What the machine lacks is said in one line. Triton compiles at any of the steps."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"the GPU has too little free memory for {resolved.config.model} with these settings"
        ) from error
    except OSError as error:
        on_gpu = resolved.device.type == "cuda"
        advice = "; Triton needs a folder that it can write, which TRITON_CACHE_DIR names" * on_gpu
        raise StartupError(f"cannot start: {one_line(error)}{advice}") from error
    except (subprocess.CalledProcessError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "C compiler" not in str(error):
            raise
        raise StartupError(
            f"Triton needs a C compiler and Python's headers: {one_line(error)}"
        ) from error
