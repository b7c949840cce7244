"""Drive the matcher one byte at a time, with no model."""

import functools

import numpy as np

from isotoken.sampler.grammar.formats import StructuredOutputs
from isotoken.sampler.grammar.matcher import Grammars, Move

EOS = 256
PIECES = [bytes([byte]) for byte in range(256)] + [b"<eos>"]


@functools.cache
def grammars():
    return Grammars(PIECES, [], [EOS], len(PIECES))


def start(**structured):
    state = grammars().start(StructuredOutputs(**structured).as_grammar())
    assert not state.error
    return state


def allowed(state):
    assert not state.error
    return np.unpackbits(state.mask.view(np.uint8), bitorder="little")[: EOS + 1]


def step(state, byte):
    return grammars().advance([Move(state, byte)])[0]


def accepts(state, text):
    tokens = [*text.encode(), EOS]
    return state.matcher.validate_tokens(tokens) == len(tokens)


def walk(state, random, length=40):
    """A random text of the grammar, which tries to end after that length. None if it cannot."""
    weights = np.ones(EOS + 1)
    weights[128:EOS] = 0.02
    weights[list(b'{[",@.:/-')] = random.choice([2, 20])
    matcher = state.matcher.deep_copy()
    text = bytearray()
    while len(text) < 20 * length:
        if len(text) == length:
            weights[list(b"{[,")] = 0.2
            weights[[*b'}]"', EOS]] = 500
        totals = np.cumsum(weights * np.frombuffer(matcher.compute_logit_bias(), np.uint8))
        assert not matcher.is_error(), (text, matcher.get_error())
        token = int(np.searchsorted(totals, random.random() * totals[-1], side="right"))
        if token == EOS:
            return text.decode()
        matcher.consume_token(token)
        text.append(token)
    return None
