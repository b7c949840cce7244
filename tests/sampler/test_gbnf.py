"""A GBNF grammar allows exactly its language, and Lark is told from it."""

import itertools

import pytest
from grammars import EOS, PIECES, accepts, allowed, start, step
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLParserLimits

from isotoken import RequestError
from isotoken.sampler.grammar import limits
from isotoken.sampler.grammar.formats import StructuredOutputs
from isotoken.sampler.grammar.native import compile_lark, vocabulary

LETTERS = "abéè"  # the last two start with the same byte
LONGEST = 4
TEXTS = ["".join(t) for n in range(LONGEST + 1) for t in itertools.product(LETTERS, repeat=n)]
NAMES = ["root", "start", "a-B"]
REPEATS = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{0,2}": (0, 2), "{2,}": (2, 9)}

EXPRESSIONS = st.recursive(
    st.tuples(st.just("text"), st.text(LETTERS, max_size=3))
    | st.tuples(st.just("class"), st.text(LETTERS, min_size=1, max_size=2))
    | st.tuples(st.just("call"), st.sampled_from(NAMES)),
    lambda inner: (
        st.tuples(st.sampled_from([" ", " | "]), st.lists(inner, min_size=2, max_size=3))
        | st.tuples(st.sampled_from(list(REPEATS)), inner)
    ),
    max_leaves=6,
)


def spell(expression):
    kind, body = expression
    if kind in REPEATS:
        return f"({spell(body)}){kind}"
    if kind in (" ", " | "):
        return f"({kind.join(map(spell, body))})"
    return {"text": '"{}"', "class": "[{}]", "call": "{}"}[kind].format(body)


def joined(first, second):
    return {a + b for a in first for b in second if len(a) + len(b) <= LONGEST}


def language(expression, known):
    """Its texts up to the longest, given those of the rules."""
    kind, body = expression
    if kind == " | ":
        return set().union(*(language(part, known) for part in body))
    if kind in REPEATS or kind == " ":
        least, most = REPEATS.get(kind, (len(body), len(body)))
        parts = (
            [language(body, known)] * most if kind != " " else [language(p, known) for p in body]
        )
        return set().union(*list(itertools.accumulate(parts, joined, initial={""}))[least:])
    return {body} if kind == "text" else set(body) if kind == "class" else known[body]


def check_language(bodies):
    known = dict.fromkeys(NAMES, frozenset())
    while known != (more := {n: language(b, known) for n, b in zip(NAMES, bodies, strict=True)}):
        known = more
    text = "\n".join(f"{name} ::= {spell(body)}" for name, body in zip(NAMES, bodies, strict=True))
    if known["root"]:
        state = start(grammar=text)
        assert {each for each in TEXTS if accepts(state, each)} == known["root"], text


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.tuples(EXPRESSIONS, EXPRESSIONS, EXPRESSIONS))
def test_the_language_is_what_brute_force_derives(bodies):
    check_language(bodies)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= ("walk" | "walker") "ed"', ["walked", "walkered"], ["walker"]),
        ('root ::= word "ing"\nword ::= [a-z]+', ["singing"], ["ing", "sings"]),
        ('root ::= w "(" root ")" | w "ing"\nw ::= [a-z]+', ["in(sing)"], ["in(ing)"]),
        ('root ::= x "é" root?\nx ::= "a" | "aè"', ["aé", "aèéaé"], ["aè"]),
        (r'root ::= "\u00e9\U0001F600\x41\u0000" [\u0061-\u0063]', ["é😀A\0b"], ["é😀A\0d"]),
        ('root ::= start "b"\nstart ::= "a"', ["ab"], ["a"]),
        ('root ::= aB a-b 1\naB ::= "x"\na-b ::= "y"\n1 ::= "z"', ["xyz"], ["xxz"]),
        ("root ::= .", ["\n", "猫"], ["", "ab"]),
        ("root ::= [a&&b~~-]+ [^\\]^]", ["a&~-["], ["a]", "a^", "cc"]),
        ('\ufeff# start: x\r\nroot ::= "a" # or\r\n  | ", temperature="\r\n', ["a"], [""]),
    ],
)
def test_what_a_longest_match_or_another_syntax_would_misread(grammar, good, bad):
    state = start(grammar=grammar)
    assert [text for text in good + bad if accepts(state, text)] == good


def test_a_mask_offers_both_ways_on():
    state = start(grammar='root ::= ("walk" | "walker") "ed" root?')
    for byte in b"walke":
        state = step(state, byte)
    assert bytes(allowed(state).nonzero()[0].tolist()) == b"dr"


def test_free_text_stays_one_lexeme_beside_words_that_are_split():
    text = 'root ::= ("a" | "ab") root "<" free ">" | "b"\nfree ::= [^>]*'
    lines = StructuredOutputs(grammar=text).as_grammar().lark.splitlines()
    assert [line[0] for line in lines if "10ffff" in line] == ["T"]


def test_a_grammar_too_large_to_study_is_still_exact(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 2000)
    doubling = "".join(f"r{n} ::= r{n + 1} r{n + 1}?\n" for n in range(40))
    state = start(grammar=f'root ::= "(" root ")" | r0 "ab"\n{doubling}r40 ::= "a"')
    assert [accepts(state, text) for text in ("(aab)", "aaab", "ab")] == [True, True, False]


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ('x ::= "a"', "no rule `root`"),
        ("root ::= absent", "no rule `absent`"),
        ('root ::= "a"\nx ::= ("b"', "line 2.*expected \\)"),
        ('root ::= "\\q"', "escape"),
        ('root ::= "\\ud800"', "not a Unicode character"),
        ("root ::= [z-a]", "out of order"),
        ('root ::= "a"{3,2}', "out of order"),
        ("root ::= " + "(" * 5000, "nested too deeply"),
        ("start: %json {", "not valid JSON"),
        ('start: %json {"x-guidance": {"lenient": true}}', "x-guidance"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused_with_the_reason(grammar, reason):
    with pytest.raises(RequestError, match=reason):
        StructuredOutputs(grammar=grammar).as_grammar()


@pytest.mark.parametrize("head", ["start", "?start", "!start", "// x\n  start[capture]"])
def test_lark_is_recognised_however_its_start_is_marked(head):
    assert accepts(start(grammar=f'{head}: "a ::= b"'), "a ::= b")


def test_a_schema_inside_lark_is_treated_like_any_other():
    state = start(
        grammar="""start: "%json" /%json/ day tags // %json {
        day: %json {"type": "string", "format": "date"}
        tags: %json {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": true}"""
    )
    tails = ['"2024-02-29"[2, 1]', '"2023-02-29"[1]', '"2024-02-29"[1,1]', '"2024-02-29"[  1]']
    assert [tail for tail in tails if accepts(state, "%json%json" + tail)] == tails[:1]


@pytest.mark.parametrize("rest", ['"(" root ")"', '"<b>" root "</b>"'])
def test_a_loop_over_free_text_is_not_read_letter_by_letter(rest):
    words = [bytes(each) for each in itertools.product(b"acdefghijk", repeat=4)]
    tokenizer = vocabulary([*PIECES, *words], [], [EOS])
    text = f"root ::= item+\nitem ::= text | {rest}\ntext ::= [^()]+"
    lark = StructuredOutputs(grammar=text).as_grammar().lark
    matcher = compile_lark(tokenizer, lark, LLParserLimits(step_max_items=1000))
    assert set(matcher.compute_logit_bias()[len(PIECES) :]) == {200}
