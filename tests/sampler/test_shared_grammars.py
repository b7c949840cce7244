"""A shared grammar is compiled once, and its masks do not depend on who else uses it."""

import random

import pytest
from grammars import EOS, PIECES
from llguidance import LLParserLimits

from isotoken.engine.grammar.guide import Guide, work
from isotoken.sampler.grammar import matcher
from isotoken.sampler.grammar.formats import Grammar
from isotoken.sampler.grammar.matcher import Grammars, Move

LARK = 'start: /[01]*1[01]{9}/ "."'  # most digits make a new state in the lexer


def interleaved_masks(shared, count=6):
    """Of sequences that join one after another, and then take turns."""
    grammars = Grammars(PIECES, [], [EOS], len(PIECES))
    generator = random.Random(0)
    texts = [bytes(generator.choices(b"01", k=30)) + b"1000000000." for _ in range(count)]
    states = {}
    masks = []
    for turn in range(41 + count):
        if turn < count:
            states[turn] = grammars.start(Grammar(LARK, "tools", shared))
        going = [n for n in states if turn - n < 41]
        moves = [Move(states[n], texts[n][turn - n], last_use=n % 2 == 0) for n in going]
        states |= zip(going, grammars.advance(moves) if moves else [], strict=True)
        masks += [state.mask.tolist() for state in states.values()]
    assert all(state.allows(EOS) for state in states.values())
    return masks


@pytest.mark.parametrize("room", [None, 5, 30, 100, 200])
def test_sharing_changes_no_mask_even_where_the_lexer_fills_up(monkeypatch, room):
    expected = interleaved_masks(shared=False)
    compiled = []
    compile_lark = matcher.compile_lark
    monkeypatch.setattr(matcher, "compile_lark", lambda *a: compiled.append(a) or compile_lark(*a))
    if room:
        monkeypatch.setattr(matcher, "_SHARED_LIMITS", LLParserLimits(max_lexer_states=room))
    assert interleaved_masks(shared=True) == expected
    assert (len(compiled) == 1) == (room is None)


def test_a_full_lexer_is_noticed_without_the_matcher_that_filled_it(monkeypatch):
    monkeypatch.setattr(matcher, "_SHARED_LIMITS", LLParserLimits(max_lexer_states=20))
    grammars = Grammars(PIECES, [], [EOS], len(PIECES))
    first = state = grammars.start(Grammar(LARK, "tools", shared=True))
    assert not first.trail.shared.has_failed()
    for digit in b"1101001110101100":
        [state] = grammars.advance([Move(state, digit)])
    assert first.trail.shared.has_failed()
    assert not grammars.start(Grammar(LARK, "tools", shared=True)).trail.shared.has_failed()


def masks_until_failure(grammars, company):
    """Along one text, while wrong guesses or losing beams leave it at every token."""
    generator = random.Random(0)
    text = generator.choices(b"01", k=400)
    guide = Guide(Grammar(LARK, "structured_outputs"), EOS, ())
    masks = []
    for digit in text:
        wrong = [digit ^ 1, *generator.choices(b"01", k=4)]
        guide.guesses = wrong if company == "guesses" else []
        work(grammars, [guide])
        if guide.states[0].error:
            return masks
        masks.append(guide.masks.result()[0].tolist())
        if company == "beams":
            work(grammars, [guide.after([wrong[0]], last_use=False)])
        guide = guide.after([digit], last_use=True)
    raise AssertionError("it never met the limit")


@pytest.mark.parametrize("company", ["guesses", "beams"])
def test_a_grammar_meets_its_limit_at_the_same_token_in_any_company(monkeypatch, company):
    limits = LLParserLimits(max_lexer_states=200, precompute_large_lexemes=False)
    monkeypatch.setattr(matcher, "_LIMITS", limits)
    monkeypatch.setattr(matcher, "_UNSHARED_LIMITS", limits)
    grammars = Grammars(PIECES, [], [EOS], len(PIECES))
    alone = masks_until_failure(grammars, None)
    compiled = []
    compile_lark = matcher.compile_lark
    monkeypatch.setattr(matcher, "compile_lark", lambda *a: compiled.append(a) or compile_lark(*a))
    assert masks_until_failure(grammars, company) == alone and len(alone) > 20
    assert 2 < len(compiled) < len(alone) / 4  # the company spoilt a lexer, but not at every token
