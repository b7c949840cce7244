"""Lay out the stages of one request's reply, from the model's syntax and what the request asks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ....sampler.grammar.formats import Grammar
from .grammar import trigger
from .lark import Lark, either
from .stages import Stage, Stages
from .symbols import Alphabet, as_bytes
from .syntaxes import Channels, Syntax, Thinking

Opening = Literal["start", "reasoning", "answer"]  # where the prompt leaves off
Bans = dict[str, frozenset[int]]

_JSON_LEXEMES = re.compile(r'\{|"\w+"|.+', re.DOTALL)


@dataclass(frozen=True)
class Plan:
    alphabet: Alphabet
    thinking: Thinking | None
    budget: int | None  # of reasoning tokens
    calls: Mapping[Syntax, Grammar]  # the spellings in which a call may be made
    forbidden: Sequence[Syntax]  # and those in which none may
    call_required: bool
    answer: Grammar | None  # of the text
    stops: Sequence[str]
    end_ids: frozenset[int]

    def stages(self, opening: Opening, min_tokens: int) -> Stages:
        named = {"stop": Stage("stop")}
        named |= {calls_stage(s): Stage("calls", grammar=g) for s, g in self.calls.items()}
        named |= self._answer_stages()
        if self.thinking is None:
            return Stages(self._with_bans(named), "answer", min_tokens)
        named |= self._reasoning_stages(self.thinking)
        if channels := self.thinking.channels:
            named |= self._channel_stages(self.thinking, channels)
        else:
            named |= self._start_stages(self.thinking)
            named |= self._gap_stages(self.thinking, named["answer"])
        return Stages(self._with_bans(named), opening, min_tokens)

    @property
    def _constrained(self) -> bool:
        return self.call_required or self.answer is not None

    def _markers(self, *places: str) -> dict[str, str]:
        spellings = [syntax for syntax in self.calls if syntax.place in places]
        return {trigger(syntax, self.alphabet)[0]: calls_stage(syntax) for syntax in spellings}

    def _text(self, exits: Mapping[str, str], grammar: Grammar | None = None) -> Stage:
        spellings = [
            spell(stop) for stop in self.stops for spell in (as_bytes, self.alphabet.spell)
        ]
        return Stage("text", {**dict.fromkeys(spellings, "stop"), **exits}, grammar)

    def _answer_stages(self) -> dict[str, Stage]:
        if self._constrained:
            return self._choice_stages("answer", self._markers("text", "start"))
        if at_start := self._markers("start"):
            return {"answer": Stage("text", at_start, otherwise="text"), "text": self._text({})}
        # A forbidden marker is listed so that its start is held back, which the bans go by.
        forbidden = dict.fromkeys(self._forbidden_markers, "answer")
        return {"answer": self._text(self._markers("text") | forbidden)}

    def _choice_stages(
        self, name: str, exits: Mapping[str, str], space: str = ""
    ) -> dict[str, Stage]:
        """One of the markers, or else the answer. `space` may come before reasoning's marker."""
        if not exits:
            return {name: self._text({}, self.answer)}
        lark = Lark(self.alphabet)
        markers = [space * (to == "reasoning") + marker for marker, to in exits.items()]
        choices = [" ".join(map(lark.literal, self._lexemes(marker))) for marker in markers]
        if self.answer is None or self.call_required:
            grammar = Grammar(lark.source(either(*choices)), "tools", shared=True)
        else:  # written out here, since the user's grammar has had its own limit
            nested = f"{lark.source(either(*choices, 'answer'))}\nanswer: %lark {{\n"
            grammar = replace(self.answer, lark=f"{nested}{self.answer.lark}\n}}")
        text = f"text after {name}"
        choice = Stage("text", exits, grammar, otherwise=text, beside_json=grammar.is_json)
        return {name: choice, text: self._text({}, grammar)}

    def _lexemes(self, marker: str) -> list[str]:
        """The lexer never goes back, so a marker that starts as JSON does is cut as JSON is."""
        return _JSON_LEXEMES.findall(marker) if self.answer and self.answer.is_json else [marker]

    def _start_stages(self, thinking: Thinking) -> dict[str, Stage]:
        opens = {self.alphabet.spell(thinking.open): "reasoning"}
        if not self._constrained:
            return {"start": Stage("text", opens, otherwise="answer")}
        return self._choice_stages("start", opens | self._markers("text", "start"), thinking.before)

    def _reasoning_stages(self, thinking: Thinking) -> dict[str, Stage]:
        close = self.alphabet.spell(thinking.close)
        token = self.alphabet.added.get(thinking.close)
        forced = self._one_of(close) if token is None else _grammar(f"start: <[{token}]>")
        # A reply that ended here would lack the call or the format that it owes.
        bans = {"": self.end_ids} if self._constrained else {}
        exits = {close: "gap"}
        return {
            "reasoning": Stage("reasoning", exits, bans=bans, budget=self.budget, spent="closing"),
            "closing": Stage("reasoning", exits, forced),
        }

    def _gap_stages(self, thinking: Thinking, answer: Stage) -> dict[str, Stage]:
        """The white space after reasoning is no part of the answer."""
        if not self._constrained:
            return {"gap": Stage("markup", otherwise="answer", trims=True)}
        if not thinking.after:
            return {"gap": answer}
        return {"gap": Stage("markup", {thinking.after: "answer"}, self._one_of(thinking.after))}

    def _channel_stages(self, thinking: Thinking, channels: Channels) -> dict[str, Stage]:
        spell = self.alphabet.spell
        calls = self._markers("header")
        headers = dict(calls)
        if not (calls and self.call_required):
            headers[spell(channels.final)] = "answer"
        if calls and not self._constrained:
            headers[spell(channels.preamble)] = "preamble"
        first = {spell(thinking.open): "reasoning", **headers}
        later = [spell(channels.again) + header for header in headers]
        return {
            "start": Stage("markup", first, self._one_of(*first)),
            "gap": Stage("markup", headers, self._one_of(*later)),
            "preamble": self._text({spell(thinking.close): "gap"}),
        }

    def _one_of(self, *texts: str) -> Grammar:
        lark = Lark(self.alphabet)
        return _grammar(lark.source(either(*map(lark.literal, texts))))

    def _with_bans(self, named: Mapping[str, Stage]) -> dict[str, Stage]:
        return {
            name: stage if stage.grammar else replace(stage, bans=self._bans(named, stage))
            for name, stage in named.items()
        }

    def _bans(self, named: Mapping[str, Stage], stage: Stage) -> Bans:
        """A grammar must start between two tokens, and a forbidden marker must not be finished."""
        tables = [dict(stage.bans)]
        tables += [
            self.alphabet.completing(marker, and_more=True)
            for marker, target in stage.exits.items()
            if named[target].grammar
        ]
        if stage.otherwise is not None:
            tables.append(self._bans(named, named[stage.otherwise]))
        elif stage.kind == "text":
            tables += [
                self.alphabet.completing(marker, and_more=False)
                for marker in self._forbidden_markers
            ]
        pairs = [pair for table in tables for pair in table.items() if pair[1]]
        endings = sorted({ending for ending, _ in pairs}, key=len, reverse=True)
        return {
            ending: frozenset().union(*(tokens for end, tokens in pairs if ending.endswith(end)))
            for ending in endings
        }

    @property
    def _forbidden_markers(self) -> list[str]:
        spellings = [syntax for syntax in self.forbidden if syntax.place == "text"]
        return [trigger(syntax, self.alphabet)[0] for syntax in spellings]


def calls_stage(syntax: Syntax) -> str:
    return f"calls after {syntax.marker}"


def _grammar(lark: str) -> Grammar:
    return Grammar(lark, "messages", shared=True)
