"""The stages of a reply: stretches of free text or of a grammar, and the markers between them.

A reply starts in stage 0. Which stage it is in depends on nothing but its own tokens so far.
"""

from dataclasses import dataclass

from ...sampler.grammar.formats import Grammar


@dataclass(frozen=True)
class Exit:
    """A marker that ends a stage. The next stage starts right after it, even inside a token."""

    marker: int | str  # a token, or a text in any spelling; a special token spells no text
    to: int  # the next stage's index
    at_start: bool = False  # only as the first thing in the stage, white space aside


@dataclass(frozen=True)
class Stage:
    """Without a grammar it is free text, which costs no mask.

    A grammar must allow its stage's markers, but for a token `at_start`, which may always be first.
    """

    grammar: Grammar | None = None
    exits: tuple[Exit, ...] = ()  # the marker that ends first wins, and then the first listed
    # For free text that counts as reasoning: tokens that spell a marker, which are forced once
    # `thinking_token_budget` is spent.
    closing: tuple[int, ...] = ()
