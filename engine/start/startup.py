"""From options to a running engine. What can be refused cheaply is refused first."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NoReturn

import torch

from ...kernels.ops import BLOCK, StartupError
from ...sampler.grammar.matcher import Grammars
from ...sampler.sampler import Vocabulary
from ..config import EngineConfig
from ..engine import Engine
from ..intake import Intake
from ..ranks.group import Place, RankLost
from ..ranks.leader import Leader
from ..speculation.draft import DraftModel
from ..speculation.ngram import Lookup
from ..speculation.speculator import Drafter, Speculator
from ..text.tokenizer import Tokenizer
from .assembly import Assembled, Assembly
from .launch import lead, place_of

_log = logging.getLogger(__name__)

_SPEC_TOKENS = 4

GiveUp = Callable[[str], NoReturn]  # takes the reason


def start_engine(
    config: EngineConfig,
    share: Callable[[Intake], None] = lambda _: None,
    on_rank_lost: GiveUp | None = None,
) -> Engine:
    """`share` gets the intake before the weights load, so that a server can prepare meanwhile.

    Once the engine runs, `on_rank_lost` is called from another thread if one of its ranks dies.
    """
    follow_unless_first(config)
    try:
        return _start(config, share, on_rank_lost)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"the GPU has too little free memory for {config.model} with these settings"
        ) from error
    except RankLost as error:
        raise StartupError(str(error)) from error


def follow_unless_first(config: EngineConfig) -> None:
    """Under torchrun, a rank other than 0 stays here, and ends when rank 0 does."""
    if (place := place_of(config)).rank > 0:
        from .follower import follow

        follow(config, place)


def _start(
    config: EngineConfig, share: Callable[[Intake], None], on_rank_lost: GiveUp | None
) -> Engine:
    began = time.monotonic()
    place = place_of(config)
    assembly = Assembly(config, place)
    tokenizer = assembly.served.tokenizer
    vocabulary = assembly.vocabulary
    limits = assembly.capacity.length, config.max_num_seqs
    intake = Intake(
        tokenizer, assembly.template, vocabulary, *limits, _grammars(tokenizer, vocabulary)
    )
    share(intake)
    _log.info("Loading %s. The first start also compiles kernels, for about a minute", config.model)
    if place.ranks == 1:
        parts = assembly.assemble(group=None)
    else:
        parts = _assemble_with_ranks(config, place, assembly, on_rank_lost)
    _log.info(
        "Loaded %s on %s in %.1f s: %s, a cache of %d tokens, fingerprint %s",
        *(config.model, assembly.device, time.monotonic() - began),
        *(assembly.dtype, parts.blocks * BLOCK, parts.provenance.fingerprint),
    )
    caching = config.enable_prefix_caching
    speculator = _speculator(config, parts)
    return Engine(parts.runners[0], intake, parts.provenance, parts.blocks, caching, speculator)


def _assemble_with_ranks(
    config: EngineConfig, place: Place, assembly: Assembly, on_rank_lost: GiveUp | None
) -> Assembled:
    ranks = ExitStack()
    running = False
    followers = ranks.enter_context(ExitStack())

    def ended() -> None:
        if running and group.lost is not None and on_rank_lost is not None:
            followers.close()
            on_rank_lost(group.lost)

    try:
        group = lead(config, place, assembly.uses_nccl, followers)
        ranks.callback(group.close)
        group.watch(ended)
        parts = assembly.assemble(group, partial(Leader, group, ranks))
        running = True
        group.check()
    except BaseException:
        ranks.close()
        raise
    return parts


def _speculator(config: EngineConfig, parts: Assembled) -> Speculator | None:
    served = parts.runners[0].model
    if config.spec_model:
        drafter: Drafter = DraftModel(parts.runners[1], parts.blocks, served)
    elif config.spec_method:
        drafter = Lookup()
    else:
        return None
    return Speculator(drafter, config.spec_tokens or _SPEC_TOKENS, served.ops.device.type)


def _grammars(tokenizer: Tokenizer | None, vocabulary: Vocabulary) -> Grammars | None:
    """A reply under a grammar ends by EOS, so there must be one that can be drawn."""
    eos_ids = [token for token in vocabulary.eos_ids if token < vocabulary.drawable]
    if tokenizer is None or not eos_ids:
        return None
    return Grammars(tokenizer.pieces, tokenizer.special, eos_ids, vocabulary.size)
