"""From options to a running engine: resolve, connect, and then the steps of `assembly`."""

import logging
import time
from collections.abc import Callable

from ...kernels.ops import BLOCK, StartupError
from ...sampler.grammar.matcher import Grammars
from ...sampler.sampler import Vocabulary
from ..adapters.errors import AdapterError
from ..config import EngineConfig
from ..engine import Engine
from ..intake import Intake
from ..live.resident import Resident
from ..ranks.group import RankLost
from ..speculation.cost import step_time
from ..speculation.draft import DraftModel
from ..speculation.ngram import Lookup
from ..speculation.speculator import Drafter, Speculator
from ..text.tokenizer import Tokenizer
from .assembly import Assembled, Postpone, assemble
from .launch import GiveUp, connect, place_of
from .resolve import Resolved, resolve

_log = logging.getLogger(__name__)

_SPEC_TOKENS = 4


def start_engine(
    config: EngineConfig,
    share: Callable[[Intake], None] = lambda _: None,
    on_rank_lost: GiveUp | None = None,
    postpone: Postpone | None = None,
) -> Engine:
    """`share` gets the intake before the weights load, so that a server can prepare meanwhile.

    Once the engine runs, `on_rank_lost` is called from another thread if one of its ranks dies.
    `postpone` gets the work that need not come before the first step, to be done in that order.
    """
    follow_unless_first(config)
    try:
        return _start(config, share, on_rank_lost, postpone)
    except RankLost as error:
        raise StartupError(str(error)) from error


def follow_unless_first(config: EngineConfig) -> None:
    """Under torchrun, a rank other than 0 stays here, and ends when rank 0 does."""
    if (place := place_of(config)).rank > 0:
        from .follower import follow

        follow(config, place)


def _start(
    config: EngineConfig,
    share: Callable[[Intake], None],
    on_rank_lost: GiveUp | None,
    postpone: Postpone | None,
) -> Engine:
    began = time.monotonic()
    resolved = resolve(config, place_of(config))
    intake = _intake(resolved)
    share(intake)
    _log.info("Loading %s. The first start also compiles kernels, for about a minute", config.model)
    if resolved.place.ranks == 1:
        parts = assemble(resolved, ranks=None, postpone=postpone)
    else:
        parts = _assemble_with_ranks(resolved, on_rank_lost)
    if postpone and intake.grammars:
        postpone(intake.grammars.prepare)
    _log.info(
        "Loaded %s on %s in %.1f s: %s, a cache of %d tokens, fingerprint %s",
        *(config.model, resolved.device, time.monotonic() - began),
        *(resolved.served.dtype, parts.pages * BLOCK, parts.provenance.fingerprint),
    )
    resident = Resident(resolved, parts)
    caching = config.enable_prefix_caching
    speculator = _speculator(config, parts)
    engine = Engine(parts.runners[0], intake, resident, caching, speculator)
    for name, folder in config.lora_modules.items():
        try:
            engine.load_lora(name, folder)
        except AdapterError as error:
            engine.runner.close()
            raise StartupError(f"lora_modules: {name}: {error}") from error
    return engine


def _intake(resolved: Resolved) -> Intake:
    tokenizer = resolved.served.stored.tokenizer
    vocabulary = resolved.vocabulary
    limits = resolved.capacity.length, resolved.capacity.sequences
    grammars = _grammars(tokenizer, vocabulary)
    routers = resolved.served.stored.spec.routers
    tops = resolved.config.max_logprobs
    return Intake(tokenizer, resolved.template, vocabulary, *limits, grammars, routers, tops)


def _assemble_with_ranks(resolved: Resolved, on_rank_lost: GiveUp | None) -> Assembled:
    ranks = connect(resolved.config, resolved.place, resolved.uses_nccl)
    try:
        parts = assemble(resolved, ranks)
        ranks.on_lost = on_rank_lost  # until now, a loss has failed start-up instead
        ranks.group.check()
    except BaseException:
        ranks.closing.close()
        raise
    return parts


def _speculator(config: EngineConfig, parts: Assembled) -> Speculator | None:
    served = parts.runners[0].model
    if config.spec_model:
        drafter: Drafter = DraftModel(parts.runners[1], served)
    elif config.spec_method:
        drafter = Lookup()
    else:
        return None
    return Speculator(drafter, config.spec_tokens or _SPEC_TOKENS, step_time(served))


def _grammars(tokenizer: Tokenizer | None, vocabulary: Vocabulary) -> Grammars | None:
    """A reply under a grammar ends by EOS, so there must be one that can be drawn."""
    eos_ids = [token for token in vocabulary.eos_ids if token < vocabulary.drawable]
    if tokenizer is None or not eos_ids:
        return None
    return Grammars(tokenizer.pieces, tokenizer.special, eos_ids, vocabulary.size)
