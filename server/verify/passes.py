"""Take a file's records to their engines. Each is loaded once, and only one at a time.

The first pass takes the records that suit the engine of the first, and sets the others aside.
Each version of updated weights is a model of its own. Adapters of like rank share an engine.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch

from ...engine.engine import Engine
from ...engine.errors import CacheTooSmall
from ...engine.llm import LLM
from ...kernels.ops import TENSOR_CORES
from ..lines import Line
from ..record.format import Mode, Record, record_on
from .adapters import Choice
from .spool import Spool

Options = Mapping[str, Any]  # keywords of `LLM`
Records = Iterator[tuple[Line, Record]]
_Later = Spool[frozenset[tuple[str, Any]]]  # by their options

_MODES: dict[Mode, Options] = {
    "portable": {"portable": True},
    "deterministic": {},
    "unchecked": {"deterministic": False},
}
# Those that any CPU can follow, though it is not its default. The others go by the mode.
_ARITHMETICS: dict[str | None, Options] = {"hopper": {"arithmetic": "hopper"}}


def in_passes(
    records: Records,
    given: Options,
    adapters: Choice,
    run: Callable[[Engine, Records], None],
    refuse: Callable[[Line, str], None],
) -> None:
    """Each record goes to `run` or, with the reason, to `refuse`."""
    for options, suited in _passes(records, given, adapters):
        try:
            llm = LLM(**options)
        except Exception as error:  # a record may name anything, so more than a refusal can come
            for line, _ in suited:
                refuse(line, f"cannot load its model: {_explained(error, given)}")
        else:
            with llm:
                run(llm.engine, suited)


def _explained(error: Exception, given: Options) -> str:
    if isinstance(error, CacheTooSmall):  # a shorter context would be another fingerprint
        return f"{error.problem}: raise {error.limit}"
    return str(error) if "model" in given else f"{error}; if it has moved, pass --model"


def _passes(
    records: Records, given: Options, adapters: Choice
) -> Iterator[tuple[Options, Records]]:
    records = ((line, adapters.applied(record)) for line, record in records)
    if (first := next(records, None)) is None:
        return
    options = engine_options(first[1], given)
    later = _Later()
    yield options, chain([first], _suited(records, options, given, later))
    for pile in list(later.piles):
        yield dict(pile), ((line, adapters.applied(record_on(line))) for line in later.drain(pile))


def engine_options(record: Record, given: Options) -> Options:
    """The record's, but for what was given. Beside another model, it names no file of its own."""
    setup = record.setup
    options: dict[str, Any] = {"model": record.model}
    options |= setup.model_dump(exclude={"mode", "arithmetic", "adapter"}, exclude_none=True)
    if setup.adapter:  # no bit depends on the largest rank, so it is rounded up
        rank = max(16, 1 << (setup.adapter.rank - 1).bit_length())
        options |= {"enable_lora": True, "max_lora_rank": rank}
    if "model" in given:
        options.pop("revision", None)
        options.pop("tokenizer", None)
    options |= given
    if given.keys() & {"arithmetic", "portable", "deterministic"}:
        return options
    if options.get("device", "auto") == "auto" and _needs_cpu(setup.arithmetic):
        options["device"] = "cpu"
    return {**options, **_ARITHMETICS.get(setup.arithmetic, _MODES[setup.mode])}


def _needs_cpu(arithmetic: str | None) -> bool:
    """Whether it is one generation's, and the GPU here is of another."""
    if arithmetic not in TENSOR_CORES or not torch.cuda.is_available():
        return False
    return torch.cuda.get_device_capability(0) != divmod(TENSOR_CORES[arithmetic].capability, 10)


def _suited(records: Records, options: Options, given: Options, later: _Later) -> Records:
    for line, record in records:
        if (own := engine_options(record, given)) == options:
            yield line, record
        else:
            later.add(line, frozenset(own.items()))
